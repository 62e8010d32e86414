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
    """Keys to look up in bulk: 16 bytes each, and no second copy while it is built."""

    def __init__(self, entries: Iterable[bytes] = ()) -> None:
        """Each item is any number of entries, end to end, as `entries` gives them."""
        buffer = bytearray()
        for chunk in entries:
            buffer += chunk
        self._entries = np.frombuffer(buffer, "S16")
        self._entries.sort()
        self._words = self._entries.view(np.uint64).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, keys: Keys) -> tuple[Mask, NDArray[np.intp]]:
        """Which of the keys are here, and the positions of those."""
        if not len(self):
            return np.zeros(len(keys), bool), np.zeros(0, np.intp)
        positions = self._entries.searchsorted(keys) % len(self)
        found = (self._words[positions] == keys.view(np.uint64).reshape(-1, 2)).all(axis=1)
        return found, positions[found]


def entries(keys: Keys) -> bytes:
    """For an `Index`."""
    return keys.tobytes()
