"""`panscan show`: an output's rows, for reading."""

import textwrap
from itertools import islice
from typing import Any

from pipeline.manifest import Manifest
from pipeline.output import Output
from pipeline.terminal import put, say, visible
from stages.errors import UsageError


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


def show_row(output: Output, row_id: str) -> None:
    Manifest.require(output)
    if row := output.find("data", row_id):
        _put_result(row)
    elif row := output.find("errors", row_id):
        put(f"{row['id']} failed in {row['stage']}: {row['error']}" + (" (may pass)" if row["retryable"] else ""))
        _put_section("Cause", row["message"])
    else:
        some = ", ".join(row["id"] for row in islice(output.rows("data", ["id"]), 3))
        raise UsageError(f"{output} has no row {row_id!r}" + (f"; its ids are like {some}" if some else ""))
    if row["input"] != "{}":
        _put_section("Other columns", row["input"])


def _put_result(row: dict[str, Any]) -> None:
    put(row["id"])
    infos = iter(row["image_info"])
    lines = []
    for message in row["messages"]:
        lines.append(f"{message['role']}:")
        for part in message["content"]:
            if part["type"] == "text":
                lines.append(textwrap.indent(part["text"], "  "))
                continue
            info = next(infos)
            lines.append(f"  [image {part['image']}, {info['width']}x{info['height']}]")
            lines += [f"    crop {box}" for box in info["crops"]]
    _put_section("Conversation", "\n".join(lines))
    _put_section(f"Prompt ({_tokens(row['prompt_tokens'])} with its images)", visible(row["prompt"]))
    _put_section(f"Reply ({_tokens(row['completion_tokens'])}, ended by {row['finish_reason']})", row["response"])


def _tokens(count: int | None) -> str:
    return "uncounted tokens" if count is None else f"{count:,} tokens"


def _put_section(title: str, body: str) -> None:
    put(f"\n{title}\n{textwrap.indent(body, '  ')}")
