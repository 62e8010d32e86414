"""Exports that keep the conversation."""

from typing import Any

from pipeline.export.destination import Destination
from pipeline.store.output import Output


def export_transformers(output: Output, destination: Destination) -> str:
    """Lines in the shape of the results of transformers' image-text-to-text pipeline."""

    def line(row: dict[str, Any]) -> dict[str, Any]:
        chat = plain_chat(row["messages"])
        reply = {"role": "assistant", "content": row["response"]}
        return {"id": row["id"], "input_text": chat, "generated_text": [*before_reply(chat), reply]}

    return f"{destination.write_lines(map(line, output.rows('data', ['id', 'messages', 'response']))):,} row(s)"


def plain_chat(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Stored messages, without the null keys that parquet gives each part."""
    return [
        {"role": turn["role"], "content": [{"type": p["type"], p["type"]: p[p["type"]]} for p in turn["content"]]}
        for turn in messages
    ]


def before_reply(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A final assistant turn is the prefilled start of the reply, which `response` already holds."""
    return chat[:-1] if chat[-1]["role"] == "assistant" else chat
