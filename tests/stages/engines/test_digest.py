"""Telling checkpoints on disk apart."""

import json

import psutil
import pytest
import torch
from safetensors.torch import save_file

from stages.engines.digest import digests_of


@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_one_small_tensor_or_a_new_last_row_among_large_ones_is_noticed(tmp_path, name, save):
    tensors = {"a": torch.zeros(2500, 2000), "b": torch.zeros(7), "c": torch.zeros(2500, 2000)}
    digests = []
    for trained in (tensors["b"][:0], tensors["b"][:0], tensors["b"][3:4], tensors["a"][-1]):
        trained += 1
        save(tensors, tmp_path / name)
        digests.append(digests_of(str(tmp_path))[name])
    assert (digests[0] == digests[1], len(set(digests))) == (True, 3)


def test_of_100_gb_under_a_thousandth_is_read(tmp_path):
    size = 50_000_000
    header = json.dumps({f"t{n}": {"data_offsets": [n * size, (n + 1) * size]} for n in range(100)}).encode()
    for shard in range(20):
        with open(tmp_path / f"{shard}.safetensors", "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + 100 * size)  # sparse
    before = psutil.Process().io_counters().read_chars
    assert len(digests_of(str(tmp_path))) == 20
    assert psutil.Process().io_counters().read_chars - before < 100_000_000
