"""Finds a process that is not dead, and makes no progress."""

import time
from collections.abc import Hashable

from stages.core.meter import Status
from stages.engines.base import EngineDiedError

_LONGEST_TICK = 5  # seconds. A longer gap between two looks is the watcher's own stall.


class HungError(EngineDiedError):
    """A thread of this very process is stuck, and nothing can end it."""


def progress_of(status: Status) -> int:
    return status.progress + status.new_tokens


class Watchdog:
    def __init__(self, minutes: float) -> None:
        self.minutes = minutes
        self._seen: dict[Hashable, tuple[object, float]] = {}  # each one's last sign of life, and since when
        self._clock, self._last_look = 0.0, time.monotonic()

    def stalled(self, signs: dict[Hashable, object]) -> list[Hashable]:
        """Those whose sign has not changed in time. One that is no longer given counts as unchanged."""
        self._clock += min((now := time.monotonic()) - self._last_look, _LONGEST_TICK)
        self._last_look = now
        for name, sign in signs.items():
            if name not in self._seen or self._seen[name][0] != sign:
                self._seen[name] = sign, self._clock
        limit = 60 * self.minutes or float("inf")
        stalled = [name for name, (_, since) in self._seen.items() if self._clock - since > limit]
        for name in stalled:
            del self._seen[name]
        return stalled

    def describe(self, what: str, status: Status) -> str:
        row = f" on the row {status.row:.200}" if status.row else ""
        return f"{what} made no progress{row} for {self.minutes:g} minute(s) (resources.hang_minutes)"
