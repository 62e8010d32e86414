"""Finds the outputs that a command names, and gives it one consistent view of each."""

import glob
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from pipeline.results.results import Results, shard_of, view_of
from pipeline.store.files import MANIFEST, Output, UnreadableError
from pipeline.store.manifest import Manifest, outdated_note
from pipeline.store.sql import MEMORY_BYTES, Database, OutOfMemoryError
from pipeline.terminal import say
from stages.io.address import is_folder, locate, resolve

T = TypeVar("T")
_TRIES = 20
_MOST_MEMORY = 32 * MEMORY_BYTES


@dataclass(frozen=True)
class Outputs:
    """One output, or those of an array job's shards."""

    members: list[Output]
    folder: Output | None  # for its scores and reports. Several have one only if they were named by it.

    def __str__(self) -> str:
        return str(self.folder or os.path.commonprefix(list(map(str, self.members))).rpartition("/")[0] or "/")

    @property
    def is_several(self) -> bool:
        return self.members != [self.folder]

    def missing(self) -> str | None:
        """In words, if these are some shards of an array job and not all."""
        shards = [shard_of(Manifest.require(one)) for one in self.members] if self.is_several else []
        if len(counts := {count for _, count in shards}) != 1:
            return None
        missing = sorted(set(range(count := counts.pop())) - {number for number, _ in shards})
        return f"{len(missing)} of the job's {count} parts are not here, such as {missing[0]}." if missing else None


def open_outputs(*paths: str) -> Outputs:
    """Each path is an output, a pattern for some, or a folder of them."""
    found: dict[str, Output] = {}
    for path in paths:
        if (output := Output(path)).exists(MANIFEST):
            found[output.address] = output
            continue
        store, inner = locate(address := resolve(path).rstrip("/"))
        pattern = f"{glob.escape(inner)}/*" if is_folder(store, inner) else inner
        prefix, matches = address[: address.rfind(inner)], sorted(store.glob(f"{pattern}/{MANIFEST}"))
        inside = [Output(prefix + name.rpartition("/")[0]) for name in matches]
        is_lone = len(inside) == 1 and pattern != inner and shard_of(Manifest.require(inside[0]))[1] == 1
        if not inside or is_lone:
            Manifest.require(output)
        found |= {one.address: one for one in inside}
    members, first = list(found.values()), Output(paths[0])
    if list(found) == [first.address]:
        return Outputs(members, members[0])
    is_parent = len(paths) == 1 and all(address.rpartition("/")[0] == first.address for address in found)
    return Outputs(members, first if is_parent else None)


def consistently(outputs: list[Outputs], read: Callable[..., T]) -> T:
    """Calls `read` with the `Results` of each. It may be cut short and called again, so it must publish last."""
    for note in filter(None, (one.missing() for one in outputs)):
        say(f"Note: {note}")
    memory, tries = 2 * MEMORY_BYTES, 0
    while True:
        views = [list(map(view_of, one.members)) for one in outputs]
        try:
            with Database(memory) as database:
                results = [
                    Results(own, database, str(one), one.folder) for one, own in zip(outputs, views, strict=True)
                ]
                found = read(*results)
            break
        except OutOfMemoryError:
            if (memory := 4 * memory) > _MOST_MEMORY:
                raise
            say("Note: these rows are large. Starting again with more memory.")
        except UnreadableError:
            if (tries := tries + 1) == _TRIES or not any(
                view.snapshot.may_have_moved() for own in views for view in own
            ):
                raise
            say("Note: a job moved rows while they were being read. Starting again.")
            time.sleep(0.05 * tries)
    for count in filter(None, (one.manifest.counts.get("outdated") for one in results)):
        say(f"Note: {outdated_note(count)}")
    return found
