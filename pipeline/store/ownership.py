"""Tells the files that panscan wrote from a user's own in the same folder, which it never removes or replaces."""

import json

from pipeline.store import schema
from pipeline.store.output import COMPARISON, EMPTY, REPORT, ROW_SCORES, SCORES, Output, run_of
from stages.core.errors import UsageError

# Made from the rows, and so stale once they change. `scores.json` goes first: it marks `scores.parquet` as valid.
DERIVED = (SCORES, ROW_SCORES, REPORT, COMPARISON)


def check_parts(output: Output) -> None:
    """Refuses a folder where other parquet files stand among the rows."""
    foreign = [
        name
        for folder, columns in schema.FOLDERS.items()
        for file in output.listing(folder)
        if file.endswith(".parquet") and not file.startswith(".") and not run_of(name := f"{folder}/{file}")
        if columns_of(output, name) not in (columns.names, schema.DATA_1.names if folder == "data" else None, None)
        or (file == EMPTY and _has_rows(output, name))
    ]
    if foreign:
        raise UsageError(
            f"{output} holds parquet files that are not panscan's: {_listed(foreign)}; "
            "move them away, or choose another folder"
        )


def check_changeable(output: Output, parts: list[str]) -> None:
    """A copy under another name is read like any part, and never changed."""
    if copies := [part for part in parts if not run_of(part)]:
        raise UsageError(
            f"this run would change rows of {output} in files that panscan did not write: {_listed(copies)}; "
            "move them away, or choose another folder"
        )


def check_replaceable(output: Output, *names: str) -> None:
    unknown = [name for name in names if output.exists(name) and not is_ours(output, name)]
    if foreign := list(filter(output.exists, unknown)):  # or a run has just removed its own
        raise UsageError(f"{output} holds {_listed(foreign)}, which panscan did not write and would replace; move it")


def remove_derived(output: Output) -> None:
    for name in DERIVED:
        if is_ours(output, name):
            output.remove(name)


def is_ours(output: Output, name: str) -> bool:
    """Whether this one of the derived files is there, and has the content that panscan gives it."""
    if (output.info(name) or {}).get("type") != "file":
        return False
    if name == SCORES:
        return are_scores(output.read(name))
    if name == ROW_SCORES:
        columns = columns_of(output, name) or []
        return columns[:3] == ["id", "failed", "references"] and columns[-1].endswith("_tallies")
    start = (output.read(name) or b"")[:1024]
    titled = b"<title>panscan report</title>" in start or b"<title>panscan comparison</title>" in start
    return titled and b"script-src 'sha256-" in start


def are_scores(content: bytes | None) -> bool:
    try:
        fields = json.loads(content or "")
    except ValueError:
        return False
    return isinstance(fields, dict) and fields.keys() >= {"format_version", "metrics", "counts", "evaluation"}


def columns_of(output: Output, name: str) -> list[str] | None:
    """Empty unless it is a parquet file, and None if it has gone since it was listed."""
    try:
        with output.parquet(name) as file:
            return file.schema_arrow.names
    except FileNotFoundError:
        return None
    except (UsageError, IsADirectoryError):
        return []


def _has_rows(output: Output, name: str) -> bool:
    try:
        with output.parquet(name) as file:
            return file.metadata.num_rows > 0
    except FileNotFoundError:
        return False


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
