"""Gives a command a consistent view of an output, of a job's steps, or of several outputs."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from pipeline.errors import IncompleteError
from pipeline.store.manifest import Manifest, outdated_note
from pipeline.store.output import Output
from pipeline.store.several import Several, Together, missing_parts
from pipeline.store.snapshot import ChangedError, Snapshot
from pipeline.store.whole import Whole
from pipeline.terminal import say

T = TypeVar("T")
_TRIES = 200


def consistently(outputs: list[Output], read: Callable[..., T]) -> T:
    """Calls `read` with a snapshot of each output. It may be cut short and called again, so it must publish last.

    The first call reads the files where they are. If one changes meanwhile, the next has them all pinned.
    """
    restarts = 0
    for note in filter(None, map(missing_parts, outputs)):
        say(f"Note: {note}")
    for attempt in range(_TRIES):
        with ExitStack() as stack:
            try:
                snapshots = list(map(_snapshot_of, outputs))
                for snapshot in snapshots if restarts else ():
                    # On NFS, an open file does not outlast its removal by another machine.
                    snapshot.pin(stack, copy=not snapshot.local or restarts > 1)
            except ChangedError:
                time.sleep(min(0.02 * attempt, 2))
                continue
            try:
                found = read(*snapshots)
                for count in filter(None, (Manifest.require(one).counts.get("outdated") for one in snapshots)):
                    say(f"Note: {outdated_note(count)}")
                return found
            except ChangedError as error:
                say(f"Note: a job changed {error} while it was being read. Starting again.")
                restarts += 1
    raise IncompleteError(f"{outputs[-1]} changes faster than it can be listed; try again when its job has ended")


def _snapshot_of(output: Output) -> Snapshot:
    if isinstance(output, Several):
        return Together(output, list(map(_snapshot_of, output.outputs)))
    return Whole(output) if Manifest.require(output).steps else Snapshot(output)
