"""Bounds the bytes that the rows in flight hold."""

import asyncio
import heapq
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import fields, is_dataclass
from itertools import count

from PIL import Image

from pipeline.execute.resources import Limit

_FORGETTING = 0.95  # of the last large row, with each smaller one


def sizes_of(value: object) -> dict[int, int]:
    """The bytes of each array, image and string in it, by identity, so that one that rows share counts once."""
    if isinstance(value, bytes | str):
        return {id(value): len(value)}
    if isinstance(value, Image.Image):
        return {id(value): 4 * value.width * value.height}
    if isinstance(size := getattr(value, "nbytes", None), int):
        return {id(value): size}
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, one.name) for one in fields(value)]
    members = value if isinstance(value, list | tuple) else ()
    return {key: size for one in members for key, size in sizes_of(one).items()}


class Budget:
    """A row's size is known only once it has been fetched or prepared. Until then it counts as a recent row's."""

    def __init__(self, limit: Limit) -> None:
        self._limit, self._guess = limit, float(limit.first_guess)
        self._rows = self._unsized = self._bytes = 0
        self._holders = Counter[int]()
        self._sizes: dict[int, int] = {}
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    @property
    def is_full(self) -> bool:
        return bool(self._waiting)

    @property
    def is_out_of_bytes(self) -> bool:
        return self.is_full and self._expected > self._limit.bytes

    @asynccontextmanager
    async def room(self, order: int) -> AsyncIterator[Callable[[object], None]]:
        """Waits for room, the lowest `order` first. Gives a function with which the row says what it now holds."""
        held: dict[int, int] | None = None

        def hold(value: object) -> None:
            nonlocal held
            added = self._exchange(held or {}, sizes := sizes_of(value))
            if held is None:
                self._unsized -= 1
                # A dead link or a row of text is back first, and says nothing of the downloads that are under way.
                self._guess = max(added, _FORGETTING * self._guess) if sizes else self._guess
            held = sizes
            self._admit()

        heapq.heappush(self._waiting, (order, next(self._arrivals), turn := asyncio.Future[None]()))
        self._admit()
        try:
            await turn
            yield hold
        finally:
            if not turn.cancelled():
                self._rows, self._unsized = self._rows - 1, self._unsized - (held is None)
                self._exchange(held or {}, {})
            self._admit()

    def _admit(self) -> None:
        """A row that is larger than the whole budget goes alone."""
        while self._waiting and (self._waiting[0][2].cancelled() or not self._rows or self._has_room()):
            if not (turn := heapq.heappop(self._waiting)[2]).cancelled():
                self._rows, self._unsized = self._rows + 1, self._unsized + 1
                turn.set_result(None)

    @property
    def _expected(self) -> float:
        """With one more row."""
        return self._bytes + (self._unsized + 1) * self._guess

    def _has_room(self) -> bool:
        limit = self._limit
        return self._rows < limit.rows and self._unsized < limit.unsized_rows and self._expected <= limit.bytes

    def _exchange(self, old: dict[int, int], new: dict[int, int]) -> int:
        """Returns the bytes that no row held before."""
        added = sum(self._sizes.setdefault(key, size) for key, size in new.items() if key not in self._sizes)
        self._holders.update(new.keys())
        for key in old:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._bytes -= self._sizes.pop(key)
        self._bytes += added
        return added
