"""Caps the requests in flight, in all and to each host. One that hangs gives its place up, and waits aside."""

import asyncio
import math
import resource
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from stages.core.meter import Status

_LEAST_PATIENCE = 0.25  # seconds
_LOOK_SECONDS = 0.1
_ANSWERED_WITHIN = 10  # seconds: a host that has not is down or overloaded, and gets no more requests
_MOST_ASIDE = 4096


class _Gate:
    def __init__(self, places: int) -> None:
        self.places = asyncio.Semaphore(places)
        self._usual = self._spread = 0.0  # of the seconds until an answer starts, estimated as TCP does a round trip's
        self._answered = float("-inf")

    def note_answer(self, seconds: float) -> None:
        if not self._usual:
            self._usual, self._spread = seconds, seconds / 2
        self._spread += (abs(seconds - self._usual) - self._spread) / 4
        self._usual += (seconds - self._usual) / 8
        self._answered = time.monotonic()

    def is_straggler(self, waited: float) -> bool:
        patience = max(_LEAST_PATIENCE, 1.5 * self._usual, self._usual + 4 * self._spread)
        return waited > patience and time.monotonic() - self._answered < _ANSWERED_WITHIN


class Connections:
    def __init__(self, in_all: int, per_host: int, status: Status) -> None:
        self._all = _Gate(in_all)
        self._per_host = per_host
        self._hosts: WeakValueDictionary[str, _Gate] = WeakValueDictionary()
        self._status = status
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_aside = _MOST_ASIDE if files < 0 else min(_MOST_ASIDE, files // 2)

    @asynccontextmanager
    async def to(self, host: str, has_hung: bool = False) -> AsyncIterator[Callable[[], None]]:
        """Waits for a place. Yields what to call when the answer starts. One that `has_hung` does not queue again."""
        gates, held = (self._hosts.setdefault(host, _Gate(self._per_host)), self._all), list[_Gate]()
        timer, is_aside = None, False

        def may_step_aside(gate: _Gate, waited: float) -> bool:
            nonlocal is_aside
            if not gate.is_straggler(waited) or not (is_aside or self._status.stragglers < self._most_aside):
                return False
            self._status.stragglers, is_aside = self._status.stragglers + (not is_aside), True
            return True

        def look() -> None:
            nonlocal timer
            for gate in [gate for gate in held if may_step_aside(gate, time.monotonic() - start)]:
                held.remove(gate)
                gate.places.release()
            timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, look) if held else None

        def answered() -> None:
            if timer:
                timer.cancel()
            for gate in held:
                gate.note_answer(time.monotonic() - start)

        try:
            for gate in gates:
                if not (has_hung and may_step_aside(gate, math.inf)):
                    await gate.places.acquire()
                    held.append(gate)
            start = time.monotonic()
            look()
            yield answered
        finally:
            if timer:
                timer.cancel()
            self._status.stragglers -= is_aside
            for gate in held:
                gate.places.release()
