"""Lets one run at a time write to an output, on any store that lists what was just written.

A run writes a lock file, its claim, and then looks for others. Of two runs that start together, at least one sees the
other's. A claim is stale if its process is dead or, seen from another machine, once its lease has not been renewed.
Every write first checks that its run's claim is still there, so a stalled run cannot write after a takeover.
"""

import json
import os
import random
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from pipeline.errors import best_effort
from pipeline.store.output import LOCKS, Output
from pipeline.terminal import say
from stages.core.errors import UsageError, first_line
from stages.io.address import redact

LEASE_SECONDS = 60.0
_RENEWALS = 6  # in one lease


@dataclass(frozen=True)
class Claim:
    host: str
    machine: str  # differs wherever process ids have another meaning
    pid: int
    born: float
    renewed: float
    live: dict[str, Any] = field(default_factory=dict)


@contextmanager
def locked(output: Output, run_id: str) -> Iterator[Output]:
    """Yields the output to write through."""
    name = f"{LOCKS}/{run_id}.json"
    claim = Claim(socket.gethostname(), _machine(), os.getpid(), psutil.Process().create_time(), 0)
    ended, held = threading.Event(), Output(output.address, claim=name)

    def renew() -> None:
        output.write(name, json.dumps(asdict(replace(claim, renewed=time.time(), live=held.live))).encode())

    def keep_renewing() -> None:
        while not ended.wait(LEASE_SECONDS / _RENEWALS):
            with best_effort("renew the lock"):  # the store may be back by the next time
                if output.exists(name):
                    renew()

    keeper = threading.Thread(target=keep_renewing, name="lease", daemon=True)
    try:
        while True:
            for other in _others(output, name):
                _wait_out(output, other)
            try:
                renew()
            except OSError as error:
                raise UsageError(f"output.path: cannot write to {output}: {redact(first_line(error))}") from None
            if not _others(output, name):
                break
            output.remove(name)
            time.sleep(random.uniform(0, 1))
        keeper.start()
        yield held
    finally:
        ended.set()
        if keeper.is_alive():
            keeper.join()
        with best_effort("release the lock"):  # then it expires, as a killed run's does
            if output.exists(name):  # it is not, if the folder could not be written to
                output.remove(name)
            output.remove_empty_folders()


def holder_of(output: Output) -> Claim | None:
    """The run that is at work, as far as one look can tell."""
    claims = filter(None, (_claim_in(output.read(name)) for name in _others(output, "")))
    return next(filter(_seems_alive, claims), None)


def _seems_alive(claim: Claim) -> bool:
    return _is_running(claim) if claim.machine == _machine() else time.time() < claim.renewed + LEASE_SECONDS


def _others(output: Output, mine: str) -> list[str]:
    names = [f"{LOCKS}/{found}" for found in output.listing(LOCKS) if found.endswith(".json")]
    return [name for name in names if name != mine and _claim_in(output.read(name))]


def _claim_in(content: bytes | None) -> Claim | None:
    try:
        return Claim(**json.loads(content or ""))
    except (ValueError, TypeError):  # claims are written whole, so this is someone else's file
        return None


def _wait_out(output: Output, name: str) -> None:
    """Removes the claim once it is known to be dead, or raises if it is alive."""
    if not (claim := _claim_in(content := output.read(name))):
        return
    if claim.machine == _machine():
        time.sleep(0.2 * _is_running(claim))  # it may be a competing run that is about to back off
        alive = _is_running(claim) and output.exists(name)
    else:
        # However wrong its clock is, a live run renews its claim while we watch.
        wait = min(LEASE_SECONDS, max(claim.renewed + LEASE_SECONDS - time.time(), 1.5 * LEASE_SECONDS / _RENEWALS))
        say(f"A run on {claim.host} holds {output}. Waiting up to {wait:.0f} s to see whether it is alive.")
        deadline = time.monotonic() + wait
        while (now := output.read(name)) == content and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 60)
        alive = now not in (content, None)
    if alive:
        raise UsageError(
            f"another run is writing to {output} (process {claim.pid} on {claim.host}); wait for it to end"
        )
    output.remove(name)


def _is_running(claim: Claim) -> bool:
    try:
        process = psutil.Process(claim.pid)
        return abs(process.create_time() - claim.born) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _machine() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()
