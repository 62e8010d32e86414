"""Sets of ids, as sorted 128-bit hashes: 16 bytes for each, where the strings would take about 90."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.bytes_]


def key_of(row_id: str) -> bytes:
    return hashlib.blake2b(row_id.encode(), digest_size=16).digest()


def keys_of(ids: Iterable[str]) -> Keys:
    return np.fromiter(map(key_of, ids), dtype="S16")


def merged(parts: Iterable[Keys]) -> Keys:
    """All the keys, sorted, with their repeats."""
    keys = np.concatenate([keys_of([]), *parts])
    keys.sort()
    return keys


def occurrences(keys: Keys, among_sorted: Keys) -> NDArray[np.intp]:
    return np.searchsorted(among_sorted, keys, "right") - np.searchsorted(among_sorted, keys, "left")


def repeats(sorted_keys: Keys) -> Keys:
    return sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
