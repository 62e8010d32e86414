"""Where planning keeps its arrays: in memory for a small job, and in `OUTPUT/.index/` for a large one.

Those files are only ever a cache of the input and of the parts, named by a digest of what they were made from.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pipeline.store.output import INDEX, Output

# `place` is a row's position in its shard, or the number of its part.
ENTRY = np.dtype([("key", "S16"), ("quick", "<u8"), ("place", "<u4"), ("state", "u1")])
BUCKETS = 256  # of an index, by a key's first byte
Entries = NDArray[np.void]
_OFFSET = np.dtype("<u8")


@dataclass(frozen=True)
class Shelved:
    """Bytes that any task can read."""

    output: Output | None
    name: str
    content: bytes = b""

    def read(self) -> bytes | None:
        return self.output.read(f"{INDEX}/{self.name}") if self.output else self.content

    def size(self) -> int | None:
        return (self.output.info(f"{INDEX}/{self.name}") or {}).get("size") if self.output else None

    def written(self, content: bytes) -> "Shelved":
        if not self.output:
            return replace(self, content=content)
        self.output.write(f"{INDEX}/{self.name}", content)
        return self

    def with_entries(self, entries: Entries, buckets: NDArray[np.integer], count: int) -> "Shelved":
        """They are grouped by bucket, after a table of where each bucket starts."""
        sizes = np.bincount(buckets, minlength=count) * ENTRY.itemsize
        offsets = np.cumsum([(count + 1) * _OFFSET.itemsize, *sizes]).astype(_OFFSET)
        return self.written(offsets.tobytes() + entries[np.argsort(buckets, kind="stable")].tobytes())

    def with_index(self, entries: Entries) -> "Shelved":
        return self.with_entries(entries, entries.view(np.uint8)[:: ENTRY.itemsize], BUCKETS)

    def holds_index_of(self, rows: int) -> bool:
        return self.size() == (BUCKETS + 1) * _OFFSET.itemsize + rows * ENTRY.itemsize

    def entries(self, first: int = 0, end: int = BUCKETS) -> Entries:
        """Of these buckets."""
        offsets = np.frombuffer(self._range(first * _OFFSET.itemsize, (end + 1) * _OFFSET.itemsize), _OFFSET)
        return np.frombuffer(self._range(int(offsets[0]), int(offsets[-1])), ENTRY)

    def _range(self, start: int, end: int) -> bytes:
        return self.output.read_range(f"{INDEX}/{self.name}", start, end) if self.output else self.content[start:end]


def name_for(kind: str, *made_from: object) -> str:
    return f"{kind}-{hashlib.sha256(repr(made_from).encode(errors='backslashreplace')).hexdigest()[:32]}"


def has_index(output: Output) -> bool:
    return any(name.startswith("input-") for name in output.listing(INDEX))


def clear_index(output: Output, kept: Collection[str]) -> None:
    for name in output.listing(INDEX):
        is_ours = name.startswith(("input-", "lines-", "stored-", "plan-", ".draft-"))
        if is_ours and name.removesuffix(".json") not in kept:
            output.remove(f"{INDEX}/{name}")
