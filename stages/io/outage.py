"""Waits out a service that is down, where its rows would otherwise all fail."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from stages.core.errors import RowError
from stages.core.meter import Meter

T = TypeVar("T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10  # seconds between probes


class OutageError(Exception):
    """It has lasted too long. No row is at fault."""


class Outage:
    """A row that has used up its retries says nothing of the service. A `probe` that has worked before does."""

    def __init__(self, name: str, probe: Callable[[], Awaitable[object]], minutes: float, meter: Meter) -> None:
        self._name = name
        self._probe = probe
        self._minutes = minutes
        self._meter = meter
        self._check: asyncio.Task[None] | None = None
        self._changes = 0  # odd while it is down
        self._checks = 0  # that have sent their first probe

    async def ride_out(self, attempts: Callable[[], Awaitable[T]], may_probe: Callable[[], bool]) -> T:
        while True:
            if self._check and self._changes % 2:
                await asyncio.shield(self._check)
            before = self._changes
            try:
                return await attempts()
            except RowError as error:
                if not (error.retryable and self._minutes and (self._changes != before or may_probe())):
                    raise
                earlier = self._checks  # a probe that left before this failure says nothing of it
                while self._changes == before and self._checks == earlier:
                    if not self._check or self._check.done():
                        self._check = asyncio.create_task(self._wait_until_up())
                    await asyncio.shield(self._check)
                if self._changes == before:
                    raise

    async def _wait_until_up(self) -> None:
        await asyncio.sleep(pause := _FIRST_PAUSE)  # so that many failures share one probe
        self._checks += 1
        if not (cause := await self._cause()):
            return
        self._changes, start = self._changes + 1, time.monotonic()
        self._meter.notice(f"{self._name} was down ({cause}), so its rows waited.")
        try:
            with self._meter.phase(f"paused until {self._name} is back"), self._meter.time("outage"):
                while cause:
                    if time.monotonic() - start > 60 * self._minutes:
                        limit = f"{self._minutes:g} minute(s) (resources.outage_minutes)"
                        raise OutageError(f"{self._name} has been down for {limit}: {cause}")
                    await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
                    cause = await self._cause()
        finally:  # only the rows that waited hear of a failure: a later one asks the service afresh
            self._changes += 1

    async def _cause(self) -> str | None:
        """None if it is up. A lasting refusal, as of a link that has expired, is an answer too."""
        try:
            await self._probe()
        except RowError as error:
            return error.message[:200] if error.retryable else None
        return None
