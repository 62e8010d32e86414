"""Has a run wait for its object stores, say so, and stop waiting at Ctrl-C or SIGTERM."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from pipeline.errors import RunFailedError
from pipeline.terminal import say
from stages.io.address import redact
from stages.io.outage import OutageError
from stages.io.patience import Patience


class StoreDownError(RunFailedError, OutageError):
    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class _Listener:
    """Any thread can ask it, whatever the handlers are, and even while the main thread is in DuckDB or waits."""

    def __init__(self, reader: socket.socket, before: int) -> None:
        self.before = before  # the descriptor of the calling program's event loop, or -1
        self._reader, self._received, self._lock = reader, set[int](), threading.Lock()

    def received(self) -> set[int]:
        with self._lock, suppress(OSError):  # nothing new has come
            self._received.update(numbers := self._reader.recv(4096))
            if self.before != -1:
                os.write(self.before, numbers)
        return self._received & {signal.SIGINT, signal.SIGTERM}


_listeners: list[_Listener] = []


@contextmanager
def waiting_for_stores(minutes: float) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    patience = Patience(minutes, StoreDownError, lambda text: say(redact(text)), lambda: is_main and bool(_received()))
    with _listening() if is_main else nullcontext(), patience.applied():
        yield


def interruption() -> BaseException:
    """What a signal's handler raised, where a library has dropped that."""
    return SystemExit(128 + signal.SIGTERM) if signal.SIGTERM in _received() else KeyboardInterrupt()


def _received() -> set[int]:
    return {number for listener in _listeners[-1:] for number in listener.received()}


@contextmanager
def _listening() -> Iterator[None]:
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        _listeners.append(_Listener(reader, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)))
        try:
            yield
        finally:
            _received()
            _stop_listening()


def _stop_listening() -> None:
    if _listeners:
        signal.set_wakeup_fd(_listeners.pop().before)


os.register_at_fork(after_in_child=_stop_listening)  # a signal to a child of the user's code is none to the run
