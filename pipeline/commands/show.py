"""`panscan show`: an output's rows, for reading."""

import textwrap
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import typer

from pipeline.commands.arguments import OutputPath
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.reading import consistently
from pipeline.store.several import open_outputs
from pipeline.store.snapshot import Snapshot
from pipeline.store.whole import Whole, shown_reply
from pipeline.terminal import put, say, visible
from stages.core.errors import UsageError


def show(
    output: OutputPath,
    row_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The row to show whole.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="The most results, and failures, to print. 0 prints all.")] = 50,
) -> None:
    """Print the results, or all about one row."""
    if row_id is None:
        show_results(open_outputs(output), limit)
    else:
        show_row(open_outputs(output), row_id)


def show_results(output: Output, limit: int) -> None:
    def read(rows: Output) -> tuple[list[str], list[str]]:
        notes: list[str] = []
        return list(_results(rows, limit, notes)), notes

    lines, notes = consistently([output], read)
    for line in lines:
        put(line)
    for note in notes:
        say(note)


def show_row(output: Output, row_id: str) -> None:
    put("\n".join(consistently([output], lambda rows: _row(rows, row_id))))


def _results(output: Output, limit: int, notes: list[str]) -> Iterator[str]:
    manifest = Manifest.require(output)
    results = output.rows("data", ["id", "response", "responses", "finish_reason", "steps"])
    for row in islice(results, limit or None):
        yield row["id"] + ("" if row["finish_reason"] == "stop" else f"  [cut: {row['finish_reason']}]")
        yield textwrap.indent(shown_reply(row), "  ")
    failures = output.rows("errors", ["id", "stage", "error", "message"])
    for row in islice(failures, limit or None):
        yield f"{row['id']}  [failed in {row['stage']}: {row['error']}]"
        yield textwrap.indent(row["message"], "  ")
    if next(results, None) or next(failures, None):
        notes.append("There are more rows: --limit 0 shows them all.")
    if skipped := manifest.counts.get("filtered"):
        notes.append(f"{skipped:,} row(s) were skipped by the filter.")
    if manifest.status != "finished":
        notes.append(f"The last run is not finished: its status is {manifest.status}.")


def _row(output: Snapshot, row_id: str) -> list[str]:
    if lines := list(_found(output, row_id)):
        return lines
    some = ", ".join(row["id"] for row in islice(output.rows("data", ["id"]), 3))
    raise UsageError(f"{output} has no row {row_id!r}" + (f"; its ids are like {some}" if some else ""))


def _found(output: Snapshot, row_id: str) -> Iterator[str]:
    if isinstance(output, Whole):
        for name, step in output.steps.items():
            yield from [f"== {name}", *lines, ""] if (lines := list(_found(step, row_id))) else []
        return
    if output.members:
        yield from (line for member in output.members for line in _found(member, row_id))
        return
    if row := output.find("data", row_id):
        yield from _result(row)
    elif row := output.find("errors", row_id):
        yield f"{row['id']} failed in {row['stage']}: {row['error']}" + (" (retryable)" if row["retryable"] else "")
        yield _section("Cause", row["message"])
    elif row := output.find("skipped", row_id):
        yield f"{row['id']} was skipped by the filter"
    else:
        return
    if row["input"] != "{}":
        yield _section("Other columns", row["input"])


def _result(row: dict[str, Any]) -> Iterator[str]:
    yield row["id"]
    infos, clips = iter(row["image_info"]), iter(row.get("video_info") or [])
    lines = []
    for message in row["messages"]:
        lines.append(f"{message['role']}:")
        for part in message["content"]:
            if part["type"] == "video":
                lines.append(f"  [video {_about(clip)}]" if (clip := next(clips, None)) else "  [video]")
                continue
            if part["type"] != "image":
                lines.append(textwrap.indent(part["text"], "  " if part["type"] == "text" else "  (reasoning) "))
                continue
            info = next(infos)
            lines.append(f"  [image {part['image']}, {info['width']}x{info['height']}]")
            lines += [f"    crop {box}" for box in info["crops"]]
    yield _section("Conversation", "\n".join(lines))
    yield _section(f"Prompt ({_tokens(row['prompt_tokens'])} with its images)", visible(row["prompt"]))
    if row.get("reasoning"):
        yield _section("Reasoning", row["reasoning"])
    yield _section(f"Reply ({_tokens(row['completion_tokens'])}, ended by {row['finish_reason']})", shown_reply(row))


def _about(clip: dict[str, Any]) -> str:
    name, times = clip["path"] or f"sha256:{clip['sha256']}", ", ".join(f"{time:.1f}" for time in clip["times"])
    return f"{name}, {clip['width']}x{clip['height']}, {clip['duration']:.1f} s, shown at {times}"


def _tokens(count: int | None) -> str:
    return "uncounted tokens" if count is None else f"{count:,} tokens"


def _section(title: str, body: str) -> str:
    return f"\n{title}\n{textwrap.indent(body, '  ')}"
