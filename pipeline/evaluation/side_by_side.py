"""Two runs' replies beside each other, which needs no scores."""

import heapq
import sqlite3
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import zip_longest

from pipeline.store.output import Output
from pipeline.store.whole import shown_reply

_WIDTH = 56
_MOST_LINES = 12  # of a reply


def side_by_side(a: Output, b: Output, limit: int) -> Iterator[str]:
    counts = Counter[str]()
    with closing(sqlite3.connect("")) as index:  # a temporary file, so memory stays flat
        index.execute("create table replies (id primary key, reply)")
        in_a = index.executemany("insert or ignore into replies values (?, ?)", _replies(a)).rowcount

        def differing() -> Iterator[tuple[str, str, str]]:
            for row_id, second in _replies(b):
                (first,) = index.execute("select reply from replies where id = ?", (row_id,)).fetchone() or (None,)
                counts[kind := "alone" if first is None else "same" if first == second else "other"] += 1
                yield from [(row_id, str(first), second)] if kind == "other" else []

        shown = heapq.nsmallest(limit, differing()) if limit else sorted(differing())
    both = counts["same"] + counts["other"]
    yield f"Of {both:,} row(s) in both, {counts['same']:,} have the same reply and {counts['other']:,} another."
    if in_a > both or counts["alone"]:
        yield f"The ids do not match: {in_a - both:,} row(s) are in A alone, and {counts['alone']:,} in B."
    for row_id, *replies in shown:
        yield row_id
        for left, right in zip_longest(*map(_wrapped, replies), fillvalue=""):
            yield f"  {left:{_WIDTH}} | {right}".rstrip()
    if counts["other"] > len(shown):
        yield "More rows differ: --limit 0 shows them all."


def _replies(output: Output) -> Iterator[tuple[str, str]]:
    yield from ((row["id"], shown_reply(row)) for row in output.rows("data", ["id", "response", "steps"]))
    yield from ((row["id"], f"[failed: {row['error']}]") for row in output.rows("errors", ["id", "error"]))
    yield from ((row["id"], "[skipped]") for row in output.rows("skipped", ["id"]))


def _wrapped(reply: str) -> list[str]:
    lines = [piece for line in reply.splitlines() for piece in textwrap.wrap(line, _WIDTH)] or ["[empty]"]
    return lines[:_MOST_LINES] + ["…"] * (len(lines) > _MOST_LINES)
