"""Sets of ids, as sorted 128-bit hashes: 16 bytes for each, where the strings would take about 90."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.bytes_]
Mask = NDArray[np.bool_]


def key_of(row_id: str) -> bytes:
    return hashlib.blake2b(row_id.encode(), digest_size=16).digest()


def keys_of(ids: Iterable[str]) -> Keys:
    return np.fromiter(map(key_of, ids), dtype="S16")


def merged(parts: Iterable[Keys]) -> Keys:
    """All the keys, sorted, with their repeats."""
    keys = np.concatenate([keys_of([]), *parts])
    keys.sort()
    return keys


def contains(sorted_keys: Keys, key: bytes) -> bool:
    position = sorted_keys.searchsorted(key)
    return bool(position < len(sorted_keys) and sorted_keys[position] == key.rstrip(b"\0"))  # as numpy gives it


def repeats(sorted_keys: Keys) -> Keys:
    return sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]


class Index:
    """Keys with a value of 8 bytes and a count each: 25 bytes in all, and no second copy while it is built."""

    def __init__(self, entries: Iterable[bytes] = ()) -> None:
        """Each item is any number of entries, end to end: a key, then its value."""
        buffer = bytearray()
        for chunk in entries:
            buffer += chunk
        self._entries = np.frombuffer(buffer, "S24")
        self._entries.sort()
        self._words = self._entries.view(np.uint64).reshape(-1, 3)
        self.counts = np.zeros(len(self), np.uint8)  # how often each was seen: 0, 1, or 2 for more

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, keys: Keys) -> tuple[Mask, NDArray[np.intp]]:
        """Which of the keys are here, and the positions of those."""
        if not len(self):
            return np.zeros(len(keys), bool), np.zeros(0, np.intp)
        positions = self._entries.searchsorted(keys.astype("S24")) % len(self)
        found = (self._words[positions, :2] == keys.view(np.uint64).reshape(-1, 2)).all(axis=1)
        return found, positions[found]

    def matches(self, keys: Keys, values: bytes) -> Mask:
        """Which of the keys are here with these values."""
        found, positions = self.find(keys)
        found[found] = self._words[positions, 2] == np.frombuffer(values, np.uint64)[found]
        return found

    def mark_seen(self, keys: Keys) -> Mask:
        found, positions = self.find(keys)
        positions, times = np.unique(positions, return_counts=True)
        self.counts[positions] = np.minimum(self.counts[positions] + times, 2)
        return found

    def seen_twice(self) -> Keys:
        return self._entries[self.counts > 1].astype("S16")


def entries(keys: Keys, values: bytes | None = None) -> bytes:
    """For an `Index`."""
    last = np.frombuffer(values, np.uint64) if values else np.zeros(len(keys), np.uint64)
    return np.column_stack([keys.view(np.uint64).reshape(-1, 2), last]).tobytes()
