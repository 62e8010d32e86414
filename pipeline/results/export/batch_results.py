"""Lines as in the result file of OpenAI's Batch API."""

import hashlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pipeline.results.export.chats import reasoning_of
from pipeline.results.export.destination import Destination
from pipeline.results.results import Results


def export_openai(results: Results, destination: Destination) -> str:
    return f"{destination.write_lines(_lines(results)):,} line(s)"


def _lines(results: Results) -> Iterator[dict[str, Any]]:
    manifest = results.manifest
    columns = ["id", "response", "responses", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens"]
    for row in results.scan("result", columns):
        name = _name_of(row)
        usage = {"prompt_tokens": row["prompt_tokens"] or 0, "completion_tokens": row["completion_tokens"] or 0}
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": row["response"], "refusal": None} | reasoning_of(row),
            "logprobs": None,
            "finish_reason": "stop" if row["finish_reason"] == "stop" else "length",
        }
        others = [
            choice | {"index": number, "message": {"role": "assistant", "content": text, "refusal": None}}
            for number, text in enumerate((row.get("responses") or [])[1:], 1)
        ]
        body = {
            "id": f"chatcmpl-{name}",
            "object": "chat.completion",
            "created": int(datetime.fromisoformat(manifest.timings["started"]).timestamp()),
            "model": manifest.config["model"]["name"],
            "choices": [choice, *others],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }
        yield _line(row, response={"status_code": 200, "request_id": name, "body": body})
    for row in results.scan("skip", ["id"]):
        yield _line(row, error={"code": "skipped", "message": "the filter dropped this row"})
    for row in results.scan("error", ["id", "error", "message"]):
        yield _line(row, error={"code": row["error"], "message": row["message"]})


def _name_of(row: dict[str, Any]) -> str:
    return hashlib.blake2b(row["id"].encode(), digest_size=16).hexdigest()


def _line(row: dict[str, Any], response: Any = None, error: Any = None) -> dict[str, Any]:
    return {"id": f"batch_req_{_name_of(row)}", "custom_id": row["id"], "response": response, "error": error}
