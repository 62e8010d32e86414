"""Merges small parts into large ones. A kill at any point loses and doubles no row."""

from collections.abc import Iterator

from pipeline.store import schema
from pipeline.store.journal import Merge
from pipeline.store.output import Output, run_of
from pipeline.store.rewriting import write_batches
from stages.core.units import MIB

SMALL_PARTS_KEPT = 16
_SMALL = 32 * MIB
_MERGED = 128 * MIB


def compact(output: Output, run_id: str) -> None:
    for folder in schema.COLUMNS:
        small = {part: size for part, size in output.sizes(folder).items() if size < _SMALL and run_of(part)}
        if len(small) <= SMALL_PARTS_KEPT:
            continue
        for number, sources in enumerate(_groups(small), 1):
            target = f"{folder}/merged-{run_id}-{number:05}.parquet"
            Merge(target=target, sources=sources).save(output)
            write_batches(output, target, (batch for part in sources for batch in output.batches(part)))
            finish_merge(output)


def finish_merge(output: Output) -> None:
    if merge := Merge.load(output):
        for part in filter(run_of, merge.sources) if output.exists(merge.target) else ():
            output.remove(part)
        output.remove(Merge.NAME)


def _groups(sizes: dict[str, int]) -> Iterator[list[str]]:
    group, used = [], 0
    for part, size in sizes.items():
        group.append(part)
        if (used := used + size) >= _MERGED:
            yield group
            group, used = [], 0
    if len(group) > 1:
        yield group
