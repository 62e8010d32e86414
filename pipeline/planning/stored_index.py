"""An entry for each row that an output folder holds, made by a task for each group of its parts."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.planning.planner import Planner
from pipeline.store import schema
from pipeline.store.fingerprint import quick_halves, settings_in
from pipeline.store.id_index import keys_of
from pipeline.store.output import Output, is_part, run_of
from pipeline.store.shelf import ENTRY, Entries, Shelved
from stages.chat.filters import expression
from stages.core.errors import RowError
from stages.core.units import MIB

# The states of a stored row's entry.
RESULT, STALE_RESULT, LASTING_ERROR, RETRYABLE_ERROR, SKIP = range(5)
_GROUP_BYTES = 32 * MIB
_GROUP_PARTS = 64
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "created")


@dataclass(frozen=True)
class Wanted:
    """Which stored rows a run does again, though their input is as it was."""

    settings: tuple[str, ...] = ("",)  # the ids of those whose results may stay
    redo: str | None = None  # an expression over the output's columns
    redone: str | None = None  # the id of settings that `redo` has been done with, if they are new
    step: str = ""


@dataclass(frozen=True)
class StoredGroup:
    parts: list[str]
    index: Shelved
    rows: int
    causes: dict[str, int]  # of its errors


def index_stored(output: Output, planner: Planner, wanted: Wanted) -> list[StoredGroup]:
    planner.forget(output, "stored")
    groups = [
        (list(group), planner.scratch(output) if wanted.redo else planner.cached(output, "stored", group, wanted))
        for group in _groups(output)
    ]
    return planner.map(partial(_index_group, output, wanted), groups)


def _groups(output: Output) -> Iterator[dict[str, list[str]]]:
    """Parts with their versions. No group spans two runs, so those of earlier runs stay as they were."""
    for folder in schema.OUTCOMES:
        listed = {part: info for name, info in output.listing(folder).items() if is_part(part := f"{folder}/{name}")}
        for _, parts in groupby(listed, run_of):
            group, size = dict[str, list[str]](), 0
            for part in parts:
                group[part] = [str(listed[part].get(key)) for key in _VERSION_FIELDS]
                if (size := size + listed[part]["size"]) >= _GROUP_BYTES or len(group) >= _GROUP_PARTS:
                    yield group
                    group, size = {}, 0
            yield from [group] if group else []


def _index_group(output: Output, wanted: Wanted, given: tuple[list[str], Shelved]) -> StoredGroup:
    parts, index = given
    summary, causes = replace(index, name=f"{index.name}.json"), Counter[str]()
    with suppress(ValueError, TypeError):  # there is none, or it is damaged
        if index.holds_index_of((known := StoredGroup(parts, index, *json.loads(summary.read() or b""))).rows):
            return known
    found = [np.zeros(0, ENTRY)]
    for number, part in enumerate(parts):
        folder = part.partition("/")[0]
        columns = ["id", "fingerprint", *(["stage", "error", "retryable"] if folder == "errors" else [])]
        for batch in output.batches(part, columns + _read_by(wanted.redo, columns), 1024 if wanted.redo else 8192):
            found.append(entries := _entries(batch, folder, wanted))
            entries["place"] = number
            if folder == "errors":
                causes.update(map("{}: {}".format, batch["stage"].to_pylist(), batch["error"].to_pylist()))
    index = index.with_index(entries := np.concatenate(found))
    summary.written(json.dumps([len(entries), causes]).encode())
    return StoredGroup(parts, index, len(entries), causes)


def _read_by(redo: str | None, read_anyway: list[str]) -> list[str]:
    if not redo:
        return []
    stored = {*schema.DATA.names, *schema.ERRORS.names}
    named = stored - {"images"} if "row" in expression(redo).names else stored & expression(redo).names
    return sorted({"input", *named} - set(read_anyway))


def _entries(batch: pa.RecordBatch, folder: str, wanted: Wanted) -> Entries:
    entries, fingerprints = np.zeros(len(batch), ENTRY), batch["fingerprint"].to_pylist()
    entries["key"], entries["quick"] = (
        keys_of(batch["id"].to_pylist()),
        np.frombuffer(quick_halves(fingerprints), "<u8"),
    )
    again = np.array([settings_in(one) not in wanted.settings for one in fingerprints], bool)
    if wanted.redo and folder != "skipped":
        again |= np.array([_is_asked_for(row, wanted.redo, wanted) for row in batch.to_pylist()], bool)
    elif folder == "errors":
        again |= batch["retryable"].to_numpy(zero_copy_only=False)
    states = {"data": (STALE_RESULT, RESULT), "errors": (RETRYABLE_ERROR, LASTING_ERROR), "skipped": (SKIP, SKIP)}
    entries["state"] = np.where(again, *states[folder])
    return entries


def _is_asked_for(row: dict[str, Any], redo: str, wanted: Wanted) -> bool:
    if settings_in(row["fingerprint"]) == wanted.redone:  # the same command has been at it
        return "error" in row
    columns = {"step": wanted.step} | json.loads(row["input"]) | row
    try:
        return expression(redo).holds(columns, image_info=row.get("image_info") or [])
    except RowError:  # as for a result's column on a failed row
        return False
