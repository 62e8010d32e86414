"""A cache bounded by the size of what it holds."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MIB = 2**20
GIB = 2**30


class Lru(Generic[K, V]):
    def __init__(self, budget: float, keep_newest: bool = False) -> None:
        """With `keep_newest`, an entry that is over the budget by itself stays until the next one comes."""
        self._least = int(keep_newest)
        self._budget = budget
        self._used = 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def get(self, key: K) -> V | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: K, value: V, size: int) -> None:
        if key in self._entries or (size > self._budget and not self._least):
            return
        self._entries[key] = (value, size)
        self._used += size
        while self._used > self._budget and len(self._entries) > self._least:
            self._used -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._entries.clear()
        self._used = 0
