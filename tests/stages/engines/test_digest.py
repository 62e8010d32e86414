"""Telling checkpoints on disk apart."""

import hashlib

import psutil

from stages.engines import digest
from stages.engines.checkpoint import find_checkpoint
from stages.engines.options import ModelOptions


def test_a_large_file_is_hashed_whole_and_once_until_it_changes(tmp_path):
    def hashed(earlier):
        digest.digest_of.cache_clear()  # as in another process
        before = psutil.Process().io_counters().read_chars
        found = find_checkpoint(ModelOptions(name=str(tmp_path))).hashed(earlier)
        return found, psutil.Process().io_counters().read_chars - before > size

    (tmp_path / "config.json").write_text("{}")
    with (weights := tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(size := 50_000_000)
    first, was_read = hashed(None)
    assert (was_read, hashed(first)[0].files, hashed(first)[1]) == (True, first.files, False)
    with weights.open("r+b") as file:
        file.seek(12_345_678)
        file.write(b"\1")
    assert hashed(first)[0].files["model.safetensors"] == hashlib.sha256(weights.read_bytes()).hexdigest()[:32]
