"""Whole conversations with their images embedded, as `datasets` and fine-tuning scripts take them."""

import io
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.errors import IncompleteError
from pipeline.export import stored_images
from pipeline.export.chats import before_reply
from pipeline.export.destination import Destination
from pipeline.store import schema
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.row_groups import write_rows
from stages.core.apply import apply
from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.record import Picture, Record
from stages.media.decode import is_heic
from stages.media.pages import is_pdf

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


def export_chat(output: Output, destination: Destination) -> str:
    manifest = Manifest.require(output)
    decode, left_out, first_cause = stored_images.decoder(manifest), 0, ""

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal left_out, first_cause
        stored = output.rows("data", [*stored_images.COLUMNS, "messages", "response", "finish_reason"])
        for row, record in stored_images.with_images(stored, manifest):
            if any(part["type"] == "video" for turn in row["messages"] for part in turn["content"]):
                record.fail("export", RowError("video", "it has a clip, for which this format has no place"))
            if any(map(_needs_converting, record.images)):
                apply([decode], record, Meter())
            if record.failure:
                left_out, first_cause = left_out + 1, first_cause or f"{record.id}: {record.failure.message}"
            else:
                yield _conversation(row, record)

    with destination.file() as stream:
        written = f"{write_rows(stream, rows(), _SCHEMA):,} conversation(s)"
    if left_out:
        raise IncompleteError(
            f"wrote {written} to {destination}, and left out {left_out:,} whose images cannot be had as they were, "
            f"such as {first_cause}. A run with output.images=embed keeps them"
        )
    return written


def _conversation(row: dict[str, Any], record: Record) -> dict[str, Any]:
    reply = {"role": "assistant", "content": [{"type": "text", "text": row["response"]}]}
    chat = row["messages"]
    if chat[-1]["role"] == "assistant":  # a prefilled reply may hold images
        reply["content"] = [*(part for part in chat[-1]["content"] if part["type"] == "image"), *reply["content"]]
    images = [{"bytes": _readable(picture), "path": None} for picture in record.images]
    return {
        "id": row["id"],
        "messages": [*before_reply(chat), reply],
        "images": images,
        "finish_reason": row["finish_reason"],
    }


def _needs_converting(picture: Picture) -> bool:
    return picture.page is not None or is_pdf(picture.data or b"") or is_heic(picture.data or b"")


def _readable(picture: Picture) -> bytes | None:
    if not (_needs_converting(picture) and picture.pixels):
        return picture.data
    picture.pixels.save(png := io.BytesIO(), "PNG", compress_level=3)
    return png.getvalue()
