"""Tells the files that panscan wrote from a user's own in the same folder, which it never removes or replaces."""

import json

from pipeline.store.files import COMPARISON, EMPTY, REPORT, ROW_SCORES, SCORES, Output, Part, UnreadableError, run_of
from stages.core.errors import UsageError

# Made from the rows, and so stale once they change. `scores.json` goes first: it marks `scores.parquet` as valid.
_DERIVED = (SCORES, ROW_SCORES, REPORT, COMPARISON)


def check_copies(copies: dict[Part, list[str]]) -> None:
    """Of the files among the rows that have other names than a part's, each with its folder's columns."""
    foreign = []
    for part, ours in copies.items():
        columns, rows = _shape(part)
        if rows if part.name.endswith(f"/{EMPTY}") else not {"id", "fingerprint"} <= set(columns) <= set(ours):
            foreign.append(part)
    if foreign:
        raise UsageError(
            f"{foreign[0].output} holds parquet files that are not panscan's: {_listed([p.name for p in foreign])}; "
            "move them away, or choose another folder"
        )


def check_changeable(parts: list[Part]) -> None:
    """A copy under another name is read like any part, and never changed."""
    if copies := [part for part in parts if not run_of(part.name)]:
        raise UsageError(
            f"this run would change rows of {copies[0].output} in files that panscan did not write: "
            f"{_listed([part.name for part in copies])}; move them away or, to let it, name them like "
            "part-20000101T000000-000000-1.parquet"
        )


def check_replaceable(output: Output, *names: str) -> None:
    unknown = [name for name in names if output.exists(name) and not is_ours(output, name)]
    if foreign := list(filter(output.exists, unknown)):  # or a run has just removed its own
        raise UsageError(f"{output} holds {_listed(foreign)}, which panscan did not write and would replace; move it")


def derived_files(output: Output, prefix: str = "") -> list[str]:
    there = output.listing(prefix)
    return [prefix + name for name in _DERIVED if name in there and is_ours(output, prefix + name)]


def is_ours(output: Output, name: str) -> bool:
    """Whether this one of the derived files is there, and has the content that panscan gives it."""
    if (output.info(name) or {}).get("type") != "file":
        return False
    if name.endswith(SCORES):
        return are_scores(output.read(name))
    if name.endswith(ROW_SCORES):
        columns, _ = _shape(Part(output, name, 0))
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


def _shape(part: Part) -> tuple[list[str], int]:
    """Its columns and its number of rows, which are none unless it is a parquet file."""
    try:
        with part.parquet() as file:
            return file.schema_arrow.names, file.metadata.num_rows
    except UnreadableError:
        return [], 0


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
