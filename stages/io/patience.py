"""Waits out an object store's outage, in whichever thread and process of a job meets it.

A client tries again by itself for minutes, in silence. So a store that has been quiet is probed, and if the probe gets
no answer either, the requests in flight are dropped. They are made again once a probe is answered.
"""

import asyncio
import math
import threading
import time
import uuid
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakSet

from stages.core.errors import first_line
from stages.core.meter import Meter
from stages.io.outage import OutageError
from stages.io.store_failures import may_pass

T = TypeVar("T")
Request = Callable[[], Coroutine[Any, Any, T]]
# Together well under the lock's lease, so that a write is dropped before another run could take the output over.
QUIET_SECONDS, PROBE_SECONDS = 5.0, 10.0
_TICK = 0.2
_CLEAN_UP_SECONDS = 60  # after one request has given up, in which no other starts the wait afresh
_FAILURES_ALONE = 3  # of one read, while the store answers others, after which the fault is its object's
_PROCESS = uuid.uuid4().hex
_in_force: list["Patience"] = []
_meters: WeakSet[Meter] = WeakSet()


@dataclass(eq=False)
class Patience:
    """One job's. Sent to another process, it comes into force there."""

    minutes: float
    failure: Callable[[str], OutageError] = OutageError
    tell: Callable[[str], None] = lambda _: None
    is_stopping: Callable[[], bool] = lambda: False
    origin: tuple[str, str] = field(default_factory=lambda: (_PROCESS, uuid.uuid4().hex))
    watches: dict[object, "Watch"] = field(default_factory=dict)  # by service

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopted, (self.minutes, self.failure, self.origin)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """It also watches the stores that this process has used, since the job's others have no terminal."""
        ended = threading.Event()

        def keep_looking() -> None:
            while not ended.wait(_TICK):
                for watch in list(self.watches.values()):
                    watch.look()

        (thread := threading.Thread(target=keep_looking, name="stores", daemon=True)).start()
        _in_force.append(self)
        try:
            yield
        finally:
            _in_force.remove(self)
            self.is_stopping = lambda: True
            ended.set()
            thread.join()
            for watch in list(self.watches.values()):
                watch.close()


def in_force() -> Patience | None:
    return next((one for one in _in_force[-1:] if one.minutes), None)


def _adopted(minutes: float, failure: Callable[[str], OutageError], origin: tuple[str, str]) -> Patience:
    patience = next((one for one in _in_force if one.origin == origin), Patience(minutes, failure, origin=origin))
    if origin[0] != _PROCESS:
        _in_force[:] = [*(one for one in _in_force if one.origin[0] == _PROCESS), patience]
    return patience


def report_to(meter: Meter) -> None:
    """Its status then shows each wait, which also counts as progress: a stage that waits has not hung."""
    _meters.add(meter)


def has_waited_within(seconds: float) -> bool:
    watches = list(patience.watches.values()) if (patience := in_force()) else []
    return any(time.monotonic() - watch.last_waited < seconds for watch in watches)


class Watch:
    """Over one store."""

    def __init__(self, patience: Patience, name: str, loop: asyncio.AbstractEventLoop, probe: Request[Any]) -> None:
        self._patience, self._name, self._loop, self._probe = patience, name, loop, probe
        self._lock = threading.Lock()
        self._probing: Future[None] | None = None
        self._silence = ""  # its cause, while probes fail
        self._failing: dict[object, str] = {}  # the cause of each request that will be made again
        self._is_away = False  # as the user was last told
        self._answered = self._probed = self._gave_up = self.last_waited = -math.inf

    def ride_out(self, attempt: Callable[[], T], is_read: bool) -> T:
        since, alone, pause, key = math.inf, 0, _TICK, object()
        try:
            while True:
                began = time.monotonic()
                try:
                    return attempt()
                except Exception as error:
                    if not self._may_pass(error) or alone == _FAILURES_ALONE:
                        raise
                    self._failing[key] = cause = first_line(error)
                since, pause = min(since, failed := time.monotonic()), min(2 * pause, QUIET_SECONDS)
                was_silent = False
                while self._silence or time.monotonic() < failed + pause:
                    was_silent |= bool(self._silence)
                    self._give_up_if_due(since, cause)
                    self.look()
                    time.sleep(_TICK)
                alone += is_read and not was_silent and self._answered > began
        finally:
            self._failing.pop(key, None)
            self._report()

    def once(self, request: Request[T]) -> T:
        if self._silence:
            raise ConnectionError(self._silence)
        began, future = time.monotonic(), asyncio.run_coroutine_threadsafe(self._noted(request), self._loop)
        try:
            while not wait([future], _TICK).done:
                if self._silence:
                    raise ConnectionError(self._silence)
                if time.monotonic() - began > QUIET_SECONDS and not self._has_answered and self._patience.is_stopping():
                    raise ConnectionError("no answer")
                self.look()
            return future.result()
        finally:
            future.cancel()

    def look(self) -> None:
        with self._lock:
            is_due = time.monotonic() > max(self._answered + QUIET_SECONDS, self._probed + QUIET_SECONDS / 5)
            if is_due and (not self._probing or self._probing.done()):
                self._probed = time.monotonic()
                self._probing = asyncio.run_coroutine_threadsafe(self._ask(), self._loop)
        self._report()

    def close(self) -> None:
        if self._probing:
            self._probing.cancel()

    @property
    def _has_answered(self) -> bool:
        return self._answered > -math.inf

    def _may_pass(self, error: Exception) -> bool:
        return not isinstance(error, OutageError) and may_pass(error, self._has_answered)

    async def _noted(self, request: Request[T]) -> T:
        """A refusal is an answer too."""
        try:
            result = await request()
        except Exception as error:
            if not may_pass(error, has_answered=True):
                self._answered, self._silence = time.monotonic(), ""
            raise
        self._answered, self._silence = time.monotonic(), ""
        return result

    async def _ask(self) -> None:
        """A first request is left to run its course: only its own error tells a wrong address from an outage."""
        began = time.monotonic()
        try:
            await asyncio.wait_for(self._noted(self._probe), PROBE_SECONDS)
        except Exception as error:  # each store's client has errors of its own
            if self._has_answered and self._answered < began:
                self._silence = first_line(error) if str(error) else f"no answer in {PROBE_SECONDS:g} s"

    def _give_up_if_due(self, since: float, cause: str) -> None:
        patience, now = self._patience, time.monotonic()
        if patience.is_stopping():
            message = f"{self._name} is down: {cause}"
        elif now - since > 60 * patience.minutes or now - self._gave_up < _CLEAN_UP_SECONDS:
            message = (
                f"{self._name} has been down for {patience.minutes:g} minute(s) (resources.outage_minutes): {cause}"
            )
        else:
            return
        self._gave_up = now
        raise patience.failure(message)

    def _report(self) -> None:
        with self._lock:
            cause, phase = self._silence or next(iter(self._failing.copy().values()), ""), self._phase
            if cause:
                self.last_waited = time.monotonic()
            if cause and not self._is_away:
                limit = f"{self._patience.minutes:g} minute(s) (resources.outage_minutes)"
                self._patience.tell(f"{self._name} is down ({cause}). Waiting up to {limit} for it.")
            elif self._is_away and not cause:
                if self._answered < self._gave_up:
                    return
                self._patience.tell(f"{self._name} is back.")
            for status in [meter.status for meter in _meters] if cause or self._is_away else []:
                status.progress += 1
                if status.phase in ("", phase):
                    status.phase = phase if cause else ""
            self._is_away = bool(cause)

    @property
    def _phase(self) -> str:
        return f"paused until {self._name} is back"
