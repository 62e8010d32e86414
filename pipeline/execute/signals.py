"""Ctrl-C and SIGTERM, held back until the run can stop with its rows committed."""

import signal
import threading
from types import TracebackType
from typing import Any


class Signals:
    """After `defer`, a signal is noted, and raised by `check`, by `resume` or at the exit.

    Raised at once, it could fall between the taking of finished blocks and their commit, or into Ray's native code,
    and a second one would cut the clean-up short.
    """

    def __enter__(self) -> "Signals":
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        handlers = {number: signal.getsignal(number) for number in numbers}
        # None is a handler that Python did not install, and so could not put back.
        self._before = {number: found for number, found in handlers.items() if found not in (None, signal.SIG_IGN)}
        self._received: signal.Signals | None = None
        return self

    def defer(self) -> None:
        """Comes after `ray.init`, which installs handlers of its own."""
        for number in self._before:
            signal.signal(number, self._note)

    def resume(self) -> None:
        self._restore()
        self.check()

    def check(self) -> None:
        if not (number := self._received):
            return
        if callable(handler := self._before[number]):
            handler(number, None)  # the program's own, which usually raises
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._restore()
        if not isinstance(error, KeyboardInterrupt | SystemExit):
            self.check()

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: Any) -> None:
        self._received = self._received or signal.Signals(number)
