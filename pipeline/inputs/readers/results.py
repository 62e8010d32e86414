"""Another run's output folder: each row's own columns again, with its images and its `response`."""

import json
from collections.abc import Iterator
from typing import Any

from pipeline.inputs.options import ReadOptions
from pipeline.inputs.readers.parquet import read_parquet
from pipeline.inputs.row import File, Row
from stages.core.errors import RowError
from stages.io.address import resolve

FAILED_THERE = "no_response"
_KEPT = ("id", "response", "reasoning", "responses", "finish_reason")


def read_results(file: File, reading: ReadOptions) -> Iterator[Row]:
    with File(resolve("../run.json", file.folder), "run.json").open() as stream:
        examples = len(json.load(stream)["config"]["prompt"].get("examples", ()))
    for row in read_parquet(file, reading):
        stored, row.columns = row.columns, json.loads(row.columns["input"])
        if "error" in stored:
            row.columns["id"] = stored["id"]
            row.error = RowError(FAILED_THERE, f"its own run failed it: {stored['error']}: {stored['message']}")
        else:
            users = [turn["content"] for turn in stored["messages"] if turn["role"] == "user"] or [[]]
            row.columns.setdefault("question", "".join(part["text"] or "" for part in users[-1]))
            row.columns |= {name: stored.get(name) for name in _KEPT} | _media(own_part(stored, examples))
        yield row


def own_part(stored: dict[str, Any], examples: int) -> dict[str, Any]:
    """A stored row without so many turns of `prompt.examples`, and their images."""
    if not examples:
        return stored
    turns = stored["messages"]
    start = next(number for number, turn in enumerate(turns) if turn["role"] != "system")
    first, last = (
        sum(part["type"] == "image" for turn in turns[:end] for part in turn["content"])
        for end in (start, start + examples)
    )
    own = {name: stored[name][:first] + stored[name][last:] for name in ("images", "image_info") if name in stored}
    return stored | own | {"messages": turns[:start] + turns[start + examples :]}


def _media(stored: dict[str, Any]) -> dict[str, Any]:
    clips = [info["path"] or b"" for info in stored.get("video_info") or []]  # one that came as bytes is not kept
    return {"images": [image["bytes"] or image["path"] for image in stored["images"]]} | (
        {"videos": clips} if clips else {}
    )
