"""Ctrl-C and SIGTERM, held back until the run can stop with its rows committed."""

import signal
import threading
from types import TracebackType
from typing import Any


class Signals:
    """After `defer`, a signal is noted, and raised by `check` or at the exit.

    Raised at once, it could fall between the taking of finished blocks and their commit, or into Ray's native code,
    and a second one would cut the clean-up short.
    """

    def __enter__(self) -> "Signals":
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        handlers = {number: signal.getsignal(number) for number in numbers}
        # None is a handler that Python did not install, and so could not put back.
        self._before = {number: found for number, found in handlers.items() if found not in (None, signal.SIG_IGN)}
        self._received: int | None = None
        return self

    def defer(self) -> None:
        """Comes after `ray.init`, which installs handlers of its own."""
        for number in self._before:
            signal.signal(number, self._note)

    def check(self) -> None:
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        if self._received:
            raise SystemExit(128 + self._received)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if not isinstance(error, KeyboardInterrupt | SystemExit):
            self.check()

    def _note(self, number: int, _: Any) -> None:
        self._received = self._received or number
