"""Reads a parquet input again, for what a row's stored JSON does not keep: its columns' types and exact values."""

import pickle

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.inputs.reading import read_shard
from pipeline.inputs.row import Shard
from pipeline.results.export.table.columns import Columns, pointer
from pipeline.results.input_ids import stored_input
from pipeline.results.results import Results
from pipeline.store.fingerprint import storable
from stages.chat.compose import as_json
from stages.core.errors import UsageError

_ORIGINALS = pa.schema({"id": pa.string(), "originals_json": pa.string(), "originals": pa.binary()})


def join_originals(results: Results, columns: Columns, notes: list[str]) -> dict[str, pa.DataType]:
    """Gives the rows their `originals`, and returns the types of those that are still as they were stored."""
    try:
        listing, reading = stored_input(results.manifest, [view.snapshot.output for view in results.views])
        options, types = reading.input, _types(listing.shards)
        media = {*options.media_columns(types), options.messages, "messages", "conversations"}
        if not (names := [name for name in types if name not in media]):
            return {}
        rows = (one for shard in listing.shards for one in read_shard(shard, reading))
        cells = ((row_id, {name: row.columns.get(name) for name in names}) for row_id, row in rows)
        table = columns.table_of(((i, storable(as_json(own)), pickle.dumps(own)) for i, own in cells), _ORIGINALS)
    except UsageError as error:
        notes.append(f"The input cannot be read now, so its columns may not keep their types: {error}")
        return {}
    columns.id_column = options.id_column or ""
    columns.join(f"(select distinct on (id) * from {table})")

    def differs(name: str) -> str:
        now, then = (
            f"try(originals_json -> {pointer(name)})",
            columns.inputs[name].cell if name in columns.inputs else "null",
        )
        return (
            f"bool_or({now} is null or contains({now}, '***') or {now}::varchar != {then}::varchar)"  # or it is masked
        )

    (found,) = results.database.all(f"select {', '.join(map(differs, names))} from {columns.rows}")
    edited = {name for name, is_edited in zip(names, found, strict=True) if is_edited}
    if edited - {columns.id_column}:
        notes.append(f"Not as in the input now, so not of its type: {', '.join(sorted(edited))}.")
    return {name: types[name] for name in names if name not in edited}


def _types(shards: list[Shard]) -> dict[str, pa.DataType]:
    """Of the columns on which all of the input's files agree, if they are all parquet."""
    found: dict[str, set[pa.DataType]] = {}
    for shard in shards if all(shard.format == "parquet" for shard in shards) else ():
        with shard.files[0].open() as stream:
            for field in pq.read_schema(stream):
                found.setdefault(field.name, set()).update({field.type} - {pa.null()})
    return {name: kinds.pop() for name, kinds in found.items() if len(kinds) == 1}
