"""Rewrites stored parts with no result lost: to drop errors, to rename ids, and to clean up after a kill."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

import pyarrow as pa

from pipeline.store import schema
from pipeline.store.id_index import Keys, Mask, keys_of
from pipeline.store.output import EMPTY, Folder, Output
from pipeline.store.ownership import check_changeable, columns_of, remove_derived
from pipeline.store.row_groups import GROUP_BYTES, GROUP_ROWS, write_tables
from pipeline.store.versions import stored_format


def write_batches(output: Output, part: str, batches: Iterable[pa.RecordBatch]) -> None:
    """Replaces the part atomically, so it may be rewritten from its own rows."""
    tables = _regrouped(batches)
    first = list(islice(tables, 1))
    results = schema.DATA_1 if first and first[0].column_names == schema.DATA_1.names else schema.DATA
    others = {"errors": schema.ERRORS, "skipped": schema.SKIPPED}
    with output.writing(part) as file:
        write_tables(file, chain(first, tables), others.get(part.partition("/")[0], results))


def keep_rows(output: Output, folder: Folder, keep: Callable[[Keys], Mask]) -> None:
    """For errors and skipped rows, which cost nothing to make again."""

    def kept(batch: pa.RecordBatch) -> Mask:
        return keep(keys_of(batch["id"].to_pylist()))

    emptied = []
    for part in output.parts(folder):
        masks = [kept(batch) for batch in output.batches(part, ["id"])]
        if not any(mask.any() for mask in masks):
            emptied.append(part)
        elif not all(mask.all() for mask in masks):
            write_batches(output, part, (batch.filter(kept(batch)) for batch in output.batches(part)))
    output.remove_parts(folder, emptied, schema.OUTCOMES[folder])


def rename_results(output: Output, new_ids: dict[str, str]) -> None:
    def renamed(batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch.set_column(0, "id", pa.array([new_ids.get(old, old) for old in batch["id"].to_pylist()]))

    parts = [
        part
        for part in output.parts("data")
        if any(new_ids.keys() & batch["id"].to_pylist() for batch in output.batches(part, ["id"]))
    ]
    check_changeable(output, parts)
    remove_derived(output)
    for part in parts:
        write_batches(output, part, map(renamed, output.batches(part)))


def tidy(output: Output) -> None:
    """Removes what killed writers left, and gives a folder with no rows its columns."""
    output.remove_temporary_files()
    for folder, columns in schema.FOLDERS.items():
        if output.parts(folder):
            output.remove(f"{folder}/{EMPTY}")
        else:
            columns = stored_format(output).columns if folder == "data" else columns
            if (
                not output.exists(placeholder := f"{folder}/{EMPTY}")
                or columns_of(output, placeholder) != columns.names
            ):
                output.remove_parts(folder, [], columns)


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
