"""Runs the real command, and watches the processes and sockets that it makes."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

PANSCAN = str(Path(sys.executable).with_name("panscan"))


def panscan(*arguments, **options):
    return subprocess.run([PANSCAN, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


class Watched:
    def __init__(self, command, sockets=False, **options):
        """With `sockets`, it gathers `addresses`, which is costly."""
        self._sockets = sockets
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        # A shell's background job ignores Ctrl-C, and would pass that on.
        options |= {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
        self.process = psutil.Popen(list(map(str, command)), stderr=self._errors, **options)
        self.children = set()
        self.addresses = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (self.process, *self.children):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._errors.close()

    @property
    def stderr(self):
        return os.pread(self._errors.fileno(), 2**24, 0).decode()

    def until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.stderr
            assert self.process.poll() is None or condition(), self.stderr
            with suppress(psutil.NoSuchProcess):
                self.children.update(self.process.children(recursive=True))
            if self._sockets:
                self._note_addresses()
            time.sleep(0.3)

    def _note_addresses(self):
        ours = {self.process.pid, *(child.pid for child in self.children)}
        for socket in (socket for socket in psutil.net_connections() if socket.pid in ours):
            self.addresses.update(end.ip.removeprefix("::ffff:") for end in (socket.laddr, socket.raddr) if end)

    def wait(self):
        self.until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def survivors(self):
        alive = []
        for child in self.children:
            with suppress(psutil.NoSuchProcess):
                alive += [child] if child.status() != psutil.STATUS_ZOMBIE else []
        return alive
