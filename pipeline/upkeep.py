"""Rewrites stored parts: to drop rows, and to merge small parts. A kill at any point loses and doubles nothing."""

import json
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from pipeline import schema
from pipeline.keys import Keys, Mask, keys_of
from pipeline.output import MERGE_NOTE, Folder, Output
from pipeline.row_groups import GROUP_BYTES, GROUP_ROWS, write_tables
from stages.lru import MIB

SMALL_PARTS_KEPT = 16
_SMALL = 32 * MIB
_MERGED = 128 * MIB


def keep_rows(output: Output, folder: Folder, keep: Callable[[Keys], Mask]) -> None:
    def kept(batch: pa.RecordBatch) -> Mask:
        return keep(keys_of(batch["id"].to_pylist()))

    for part in output.parts(folder):
        if not all(kept(batch).all() for batch in output.batches(part, ["id"])):
            with output.writing(part) as file:  # in one step, under the same name
                batches = (batch.filter(kept(batch)) for batch in output.batches(part))
                write_tables(file, _regrouped(batches), schema.FOLDERS[folder])


def compact(output: Output, run_id: str) -> None:
    for folder, columns in schema.FOLDERS.items():
        small = {part: size for part, size in output.sizes(folder).items() if size < _SMALL}
        if len(small) <= SMALL_PARTS_KEPT:
            continue
        for number, sources in enumerate(_runs(small), 1):
            target = f"{folder}/merged-{run_id}-{number:05}.parquet"
            output.write(MERGE_NOTE, json.dumps({"target": target, "sources": sources}).encode())
            with output.writing(target) as file:
                write_tables(file, _regrouped(batch for part in sources for batch in output.batches(part)), columns)
            finish_merge(output)


def finish_merge(output: Output) -> None:
    for part in output.merged_away():
        output.remove(part)
    output.remove(MERGE_NOTE)


def _runs(sizes: dict[str, int]) -> Iterator[list[str]]:
    run, used = [], 0
    for part, size in sizes.items():
        run.append(part)
        if (used := used + size) >= _MERGED:
            yield run
            run, used = [], 0
    if len(run) > 1:
        yield run


def _regrouped(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    group: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in filter(len, batches):
        if group and (rows + len(batch) > GROUP_ROWS or size + batch.nbytes > GROUP_BYTES):
            yield pa.Table.from_batches(group)
            group, rows, size = [], 0, 0
        group.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
    if group:
        yield pa.Table.from_batches(group)
