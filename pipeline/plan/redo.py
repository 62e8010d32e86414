"""`--redo`: which stored rows its expression holds for."""

import json
from typing import Any

import pyarrow as pa

from pipeline.plan.resume import Settings
from pipeline.store.fingerprint import settings_in
from pipeline.store.parts import StepFolder
from pipeline.store.schema import DATA, ERRORS, SCHEMAS
from pipeline.store.sql import Database
from stages.chat.filters import expression
from stages.core.errors import RowError, UsageError

_STORED = [*DATA.names, *ERRORS.names]


def check_redo(redo: str, columns: list[str]) -> None:
    """`columns` are those that any step's rows have."""
    if unknown := expression(redo).columns - set(known := [*_STORED, *columns]):
        there = ", ".join(dict.fromkeys(known))[:600]
        raise UsageError(f"--redo names the column {min(unknown)}; the output has: {there}")


def matching(database: Database, folder: StepFolder, redo: str | None, settings: Settings) -> str:
    """A table of their ids and statuses. An id with no live row goes by its old ones, as after a kill."""
    table = database.table("select '' as id, '' as status where false")
    if not redo:
        return table
    names = set(_STORED) - {"images"} if "row" in expression(redo).names else set(_STORED) & expression(redo).names
    columns = ", ".join(f'"{name}"' for name in {"id", "status", "input", "fingerprint", *names})
    old = f"select {columns} from {folder.rows(database, ['replaced'])} anti join {folder.rows(database)} using (id)"
    own_id = settings.current_id if settings.current_id != settings.settings_id else None

    def matches(row: dict[str, Any]) -> bool:
        if settings_in(row["fingerprint"]) == own_id:  # the same command has been at it
            return row["status"] == "error"
        stored = {name: value for name, value in row.items() if name in SCHEMAS[row["status"]].names}
        try:
            values = {"step": folder.prefix.rstrip("/")} | json.loads(row["input"]) | stored
            return expression(redo).holds(values, image_info=row.get("image_info") or [])
        except RowError:  # as for a result's column on a failed row
            return False

    for batch in database.batches(
        f"select {columns} from {folder.rows(database, ['result', 'error'])} union all {old}"
    ):
        if any(mask := list(map(matches, batch.to_pylist()))):
            database.insert(pa.table(batch.select(["id", "status"]).filter(pa.array(mask))), table)
    return table
