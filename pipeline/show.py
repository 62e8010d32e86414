"""`panscan show`: an output's rows, for reading."""

import textwrap
from itertools import islice

from pipeline.manifest import Manifest
from pipeline.output import Output
from pipeline.terminal import put, say


def show_results(output: Output, limit: int) -> None:
    manifest = Manifest.require(output)
    results = output.rows("data", ["id", "response", "finish_reason"])
    for row in islice(results, limit or None):
        put(row["id"] + ("" if row["finish_reason"] == "stop" else f"  [cut: {row['finish_reason']}]"))
        put(textwrap.indent(row["response"], "  "))
    failures = output.rows("errors", ["id", "stage", "error", "message"])
    for row in islice(failures, limit or None):
        put(f"{row['id']}  [failed in {row['stage']}: {row['error']}]")
        put(textwrap.indent(row["message"], "  "))
    if next(results, None) or next(failures, None):
        say("There are more rows: --limit 0 shows them all.")
    if manifest.status != "finished":
        say(f"The last run is not finished: its status is {manifest.status}.")
