"""Lets one run at a time write to an output, on any store that lists what was just written.

A run writes a lease, and then looks for others. Of two runs that start together, at least one sees the other's. A lease
is stale if its process is dead or, seen from another machine, once its heartbeat has stopped. Every write first checks
that the lease is still there. It is written only once, so a run that has lost it cannot bring it back.

On an object store, a run first claims the output with a conditional write, so of those that start together just one
writes a lease. The claim only chooses: some stores ignore the condition, and no client here removes on a condition.
"""

import json
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from pipeline.errors import best_effort
from pipeline.store.files import LOCKS, Output
from pipeline.terminal import say
from stages.core.errors import UsageError, first_line
from stages.io.address import redact
from stages.io.atomic import create

LEASE_SECONDS = 60.0
_BEATS = 6  # in that time
_BEAT = ".beat"
_CLAIM = f"{LOCKS}/claim"  # it holds a lease's name
_LEASE = re.compile(rf"\{LOCKS}/[0-9a-f]{{32}}\.json")


@dataclass(frozen=True)
class Lease:
    host: str
    machine: str  # differs wherever process ids have another meaning
    pid: int
    born: float
    renewed: float
    live: dict[str, Any] = field(default_factory=dict)  # the run's progress


@contextmanager
def locked(output: Output) -> Iterator[Output]:
    """Yields the output to write through."""
    name = f"{LOCKS}/{uuid.uuid4().hex}.json"
    lease = Lease(socket.gethostname(), _machine(), os.getpid(), psutil.Process().create_time(), 0)
    ended, held = threading.Event(), Output(output.address, lease=name)

    def write(file: str) -> None:
        output.write(file, json.dumps(asdict(replace(lease, renewed=time.time(), live=held.progress))).encode())

    def keep_beating() -> None:
        while not ended.wait(LEASE_SECONDS / _BEATS):
            with best_effort("renew the lock"):  # the store may be back by the next time
                write(name + _BEAT)

    keeper = threading.Thread(target=keep_beating, name="lease", daemon=True)
    try:
        while True:
            for other in _others(output, name):
                _wait_out(output, other)
            try:
                if rival := _claim(output, name):
                    _wait_out_claim(output, rival)
                    continue
                write(name)
            except OSError as error:
                raise UsageError(f"output.path: cannot write to {output}: {redact(first_line(error))}") from None
            if not _others(output, name):
                break
            _clear(output, name)
            time.sleep(random.uniform(0, 1))
        keeper.start()
        yield held
    finally:
        ended.set()
        if keeper.is_alive():
            keeper.join()
        with best_effort("release the lock"):  # then it expires, as a killed run's does
            _clear(output, name)
            output.remove_empty_folders()


def holder_of(output: Output) -> Lease | None:
    """The run that is at work, as far as one look can tell."""
    return next(filter(_seems_alive, filter(None, (_latest(output, name) for name in _others(output, "")))), None)


def _seems_alive(lease: Lease) -> bool:
    return _is_running(lease) if lease.machine == _machine() else time.time() < lease.renewed + LEASE_SECONDS


def _others(output: Output, mine: str) -> list[str]:
    names = [f"{LOCKS}/{found}" for found in output.listing(LOCKS) if found.endswith(".json")]
    return [name for name in names if name != mine and _latest(output, name)]


def _latest(output: Output, name: str) -> Lease | None:
    """As of its last heartbeat."""
    try:
        lease = output.read(name)
        return Lease(**json.loads((lease and output.read(name + _BEAT)) or lease or ""))
    except (ValueError, TypeError):  # leases are written whole, so this is someone else's file
        return None


def _claim(output: Output, name: str) -> str | None:
    """The lease that has the claim, if it is another. Read back, since a write that seemed to fail may have landed."""
    if output.local:
        return None
    if not create(f"{output.address}/{_CLAIM}", name.encode()):
        say(f"Note: the store of {output} has no conditional write, so the lock goes by its listings alone.")
    return None if (claimant := _claimant(output)) == name else claimant


def _claimant(output: Output) -> str | None:
    return None if output.local or (content := output.read(_CLAIM)) is None else content.decode(errors="replace")


def _wait_out_claim(output: Output, name: str) -> None:
    """Its lease follows at once, unless its run was killed in between."""
    if not _LEASE.fullmatch(name):
        raise UsageError(f"{output}/{_CLAIM} is not panscan's; move it, or choose another folder")
    for _ in range(50):
        if _claimant(output) != name or output.exists(name):
            break
        time.sleep(LEASE_SECONDS / 600)
    _wait_out(output, name)
    _drop_claim(output, name)


def _drop_claim(output: Output, name: str) -> None:
    if _claimant(output) == name:
        output.remove(_CLAIM)


def _clear(output: Output, name: str) -> None:
    _drop_claim(output, name)
    for file in filter(output.exists, (name + _BEAT, name)):
        output.remove(file)


def _wait_out(output: Output, name: str) -> None:
    """Removes the lease once it is known to be dead, or raises if it is alive."""
    if not (lease := _latest(output, name)):
        return
    if lease.machine == _machine():
        time.sleep(0.2 * _is_running(lease))  # it may be a competing run that is about to back off
        alive = _is_running(lease) and output.exists(name)
    else:
        # However wrong its clock is, a live run's heart beats while we watch.
        wait = min(LEASE_SECONDS, max(lease.renewed + LEASE_SECONDS - time.time(), 1.5 * LEASE_SECONDS / _BEATS))
        say(f"A run on {lease.host} holds {output}. Waiting up to {wait:.0f} s to see whether it is alive.")
        left = wait
        while True:
            asked, now = time.monotonic(), _latest(output, name)
            if time.monotonic() - asked > LEASE_SECONDS / _BEATS:  # the store was away, so no heart could beat
                left = max(left, 1.5 * LEASE_SECONDS / _BEATS)
            if now != lease or left <= 0:
                break
            time.sleep(LEASE_SECONDS / 60)
            left -= LEASE_SECONDS / 60
        alive = now not in (lease, None)
    if alive:
        raise UsageError(
            f"another run is writing to {output} (process {lease.pid} on {lease.host}); wait for it to end"
        )
    _clear(output, name)


def _is_running(lease: Lease) -> bool:
    try:
        process = psutil.Process(lease.pid)
        return abs(process.create_time() - lease.born) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _machine() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()
