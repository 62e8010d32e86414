"""Identifies a checkpoint on disk by its content."""

import hashlib
from functools import lru_cache
from pathlib import Path

from stages.core.errors import UsageError

# What transformers loads. A trainer's state, its logs and a README change no reply.
_LOADED = (
    *("*.safetensors", "pytorch_model*.bin", "adapter_model.bin"),
    *("*config.json", "*.index.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)


def stamps_of(folder: str, with_code: bool = False) -> dict[str, str]:
    """Each file's size and times, by its name. Unlike mtime, ctime cannot be set back."""
    paths = {path for pattern in (*_LOADED, *["*.py"] * with_code) for path in Path(folder).glob(pattern)}
    try:
        found = {path: path.stat() for path in sorted(paths) if not path.name.startswith(".") and not path.is_dir()}
    except OSError as error:
        raise _unreadable(error) from None
    return {str(path.relative_to(folder)): f"{s.st_size}:{s.st_mtime_ns}:{s.st_ctime_ns}" for path, s in found.items()}


@lru_cache(maxsize=4096)
def digest_of(path: Path, _stamp: str) -> str:
    try:
        with path.open("rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> UsageError:
    return UsageError(f"model.name: cannot read {error.filename}: {error.strerror}")
