"""Merges small parts into large ones. A kill at any point loses and doubles no row."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

from pipeline.store import schema
from pipeline.store.journal import Merge
from pipeline.store.output import Output, run_of
from pipeline.store.rewriting import write_batches
from stages.core.units import MIB

SMALL_PARTS_KEPT = 16
_SMALL = 32 * MIB
_MERGED = 128 * MIB


def compact(output: Output, run_id: str, in_parallel: Callable[..., Any] | None = None) -> None:
    """`in_parallel` is a `map` that runs on other processes."""
    for folder in schema.COLUMNS:
        small = {part: size for part, size in output.sizes(folder).items() if size < _SMALL and run_of(part)}
        if len(small) <= SMALL_PARTS_KEPT:
            continue
        names = (f"{folder}/merged-{run_id}-{number:05}.parquet" for number in count(1))
        groups = list(zip(names, _groups(small), strict=False))
        for (target, sources), *others in [groups] if in_parallel and groups else ([group] for group in groups):
            (note := Merge(target=target, sources=sources, others=dict(others))).save(output)
            list((in_parallel or map)(partial(_merge, output), list(note.groups.items())))
            output.remove(Merge.NAME)


def finish_merge(output: Output, final: bool = True) -> None:
    """Unless `final`, a task may yet write a target, so the note stays for the next run."""
    if merge := Merge.load(output):
        for target, sources in merge.groups.items():
            for part in filter(run_of, sources) if output.exists(target) else ():
                output.remove(part)
        if final:
            output.remove(Merge.NAME)


def _merge(output: Output, group: tuple[str, list[str]]) -> None:
    target, sources = group
    if not output.exists(target):  # it does when a task is tried again
        write_batches(output, target, (batch for part in sources for batch in output.batches(part)))
    for part in sources:
        output.remove(part)


def _groups(sizes: dict[str, int]) -> Iterator[list[str]]:
    group, used = [], 0
    for part, size in sizes.items():
        group.append(part)
        if (used := used + size) >= _MERGED:
            yield group
            group, used = [], 0
    if len(group) > 1:
        yield group
