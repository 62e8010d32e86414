"""Identifies a checkpoint on disk by its content, in seconds at any size."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from stages.core.errors import UsageError
from stages.core.units import MIB

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
# What transformers loads. A trainer's state, its logs and a README change no reply.
_SETTINGS = (
    *("*config.json", "*.index.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
_WHOLE_BYTES = 32 * MIB
_SAMPLE_BYTES = 4096
_SAMPLES = 64  # spread evenly over a file
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


def digests_of(folder: str, with_code: bool = False) -> dict[str, str]:
    """By file name."""
    patterns = (*_SETTINGS, *_WEIGHTS, *["*.py"] * with_code)
    files = {path: pattern in _WEIGHTS for pattern in patterns for path in Path(folder).glob(pattern)}
    return {
        str(path.relative_to(folder)): _digest(path, weights)
        for path, weights in sorted(files.items())
        if not path.name.startswith(".") and not path.is_dir()
    }


def _digest(path: Path, weights: bool) -> str:
    try:
        with path.open("rb", buffering=0) as file:
            if not weights or (size := path.stat().st_size) <= _WHOLE_BYTES:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]
            digest = hashlib.sha256(str(size).encode())
            for start, length in sorted(_samples(file, size)):
                file.seek(start)
                digest.update(file.read(length))
            return digest.hexdigest()[:32]
    except OSError as error:
        raise UsageError(f"model.name: cannot read {path}: {error.strerror}") from None


def _samples(file: IO[bytes], size: int) -> Iterator[tuple[int, int]]:
    """Training may change a few tensors alone, or the last rows of an embedding, so each tensor is looked at."""
    yield from ((size * number // _SAMPLES, _SAMPLE_BYTES) for number in range(_SAMPLES))
    yield max(size - MIB, 0), MIB  # a .bin is a zip archive, which ends with a checksum of each tensor
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(length)) if length <= _LONGEST_HEADER else {}
        spans = [tensor["data_offsets"] for name, tensor in header.items() if name != "__metadata__"]
    except (ValueError, KeyError, TypeError, AttributeError):  # not safetensors
        return
    if spans:
        yield 8, length
    for start, end in spans:
        for offset in {start, (start + end) // 2, max(start, end - _SAMPLE_BYTES)}:
            yield 8 + length + offset, min(_SAMPLE_BYTES, end - offset)
