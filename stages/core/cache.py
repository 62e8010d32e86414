"""A least-recently-used cache, bounded by the total size of its values."""

from typing import TypeVar

from cachetools import LRUCache

K = TypeVar("K")
V = TypeVar("V")


class SizedCache(LRUCache[K, V]):
    def put(self, key: K, value: V) -> None:
        """Skips a value that is larger than the whole cache, where an assignment would raise."""
        if self.getsizeof(value) <= self.maxsize:
            self[key] = value
