"""Whole conversations with their images embedded, as `datasets` and fine-tuning scripts take them."""

import json
from itertools import starmap
from typing import Any

import pyarrow as pa

from pipeline.results.export.chats import before_reply
from pipeline.results.export.destination import Destination
from pipeline.results.export.embedding import COLUMNS, Embedding
from pipeline.results.results import Results
from pipeline.store import schema
from pipeline.store.row_groups import write_rows

_PART = pa.struct({"type": pa.string(), "text": pa.string()})
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.list_(_PART)})),
        "images": schema.DATA.field("images").type,
        "finish_reason": pa.string(),
    },
    # `datasets` finds the other columns' features from their types. It reads "Sequence" in all its releases.
    {
        "huggingface": json.dumps(
            {"info": {"features": {"images": {"_type": "Sequence", "feature": {"_type": "Image"}}}}}
        )
    },
)


def export_chat(results: Results, destination: Destination) -> str:
    embed = Embedding(results.manifest)
    rows = embed(results.scan("result", [*COLUMNS, "response", "finish_reason"]))
    with destination.file() as stream:
        written = f"{write_rows(stream, starmap(_conversation, rows), _SCHEMA):,} conversation(s)"
    embed.check(f"{written} to {destination}")
    return written


def _conversation(row: dict[str, Any], images: list[bytes]) -> dict[str, Any]:
    reply = {"role": "assistant", "content": [{"type": "text", "text": row["response"]}]}
    chat = row["messages"]
    if chat[-1]["role"] == "assistant":  # a prefilled reply may hold images
        reply["content"] = [*(part for part in chat[-1]["content"] if part["type"] == "image"), *reply["content"]]
    return {
        "id": row["id"],
        "messages": [*before_reply(chat), reply],
        "images": [{"bytes": data, "path": None} for data in images],
        "finish_reason": row["finish_reason"],
    }
