"""Exports that keep the conversation."""

from typing import Any

from pipeline.inputs.readers.results import own_part
from pipeline.results.export.destination import Destination
from pipeline.results.results import Results


def export_transformers(results: Results, destination: Destination) -> str:
    """Lines in the shape of the results of transformers' image-text-to-text pipeline."""

    def line(row: dict[str, Any]) -> dict[str, Any]:
        chat = plain_chat(row)
        reply = {"role": "assistant", "content": row["response"]} | reasoning_of(row)
        return {"id": row["id"], "input_text": chat, "generated_text": [*before_reply(chat), reply]}

    rows = results.scan("result", ["id", "messages", "response", "reasoning", "video_info"])
    return f"{destination.write_lines(map(line, rows)):,} row(s)"


def reasoning_of(row: dict[str, Any]) -> dict[str, str]:
    """As a field of the assistant's turn."""
    return {"reasoning_content": row["reasoning"]} if row.get("reasoning") else {}


def plain_chat(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A stored row's messages, without the null keys that parquet gives each part."""
    clips = (info["path"] or f"sha256:{info['sha256']}" for info in row.get("video_info") or [])

    def plain(part: dict[str, Any]) -> dict[str, Any]:
        if (kind := part["type"]) == "video":
            return {"type": kind, "video": next(clips, None)}
        return {"type": kind, "image": part["image"]} if kind == "image" else {"type": kind, "text": part["text"]}

    return [{"role": turn["role"], "content": list(map(plain, turn["content"]))} for turn in row["messages"]]


def without_examples(row: dict[str, Any]) -> dict[str, Any]:
    """The row's own turns and images."""
    return own_part(row, row["examples"])


def before_reply(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A final assistant turn is the prefilled start of the reply, which `response` already holds."""
    return chat[:-1] if chat[-1]["role"] == "assistant" else chat
