"""One flat row for each result, with the input's columns beside the response."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.export.chats import plain_chat
from pipeline.export.destination import Destination
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.row_groups import write_rows

_RESULT = ["response", "finish_reason", "prompt_tokens", "completion_tokens"]
_ON_REQUEST = {
    "logprobs": "mean_logprob",
    "second_try": "tries",
    "rank": "option_logprobs",
}  # by their keys in `generation`
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")
_TYPES = {
    frozenset({"bool"}): pa.bool_(),
    frozenset({"float"}): pa.float64(),
    frozenset({"float", "int"}): pa.float64(),
    frozenset({"int"}): pa.int64(),
    frozenset({"long"}): pa.int64(),
    frozenset({"int", "long"}): pa.int64(),
    frozenset({"texts"}): pa.list_(pa.string()),
}


def export_jsonl(output: Output, destination: Destination) -> str:
    return f"{destination.write_lines(_FlatRows(output)):,} row(s)"


def export_csv(output: Output, destination: Destination) -> str:
    rows = _FlatRows(output)
    names, count = rows.schema().names, 0
    # Without the byte-order mark, Excel reads UTF-8 as its local code page.
    with destination.file() as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(map(_spreadsheet_cell, names))
        for row in rows:
            writer.writerow(_spreadsheet_cell(row.get(name)) for name in names)
            count += 1
    return f"{count:,} row(s)"


def export_parquet(output: Output, destination: Destination) -> str:
    rows = _FlatRows(output)
    schema = rows.schema()
    texts = {field.name for field in schema if field.type == pa.string()}
    typed = ({name: _text(value) if name in texts else value for name, value in row.items()} for row in rows)
    with destination.file() as stream:
        return f"{write_rows(stream, typed, schema):,} row(s)"


class _FlatRows:
    def __init__(self, output: Output) -> None:
        self._output = output
        manifest = Manifest.require(output)
        generation = manifest.config["generation"]
        self._structured = generation["json_schema"] is not None
        self._declared = (generation["json_schema"] or {}).get("properties", {})
        self._stored = _RESULT + [column for key, column in _ON_REQUEST.items() if generation[key]]
        self._stored += ["reasoning"] * _has_any(output, "reasoning")
        shown = ["images", *["videos"] * _has_any(output, "video_info")]
        self._ours = [*shown, *(["messages"] if manifest.counts.get("chats") else []), *self._stored]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row in self._output.rows("data", ["id", "input", "messages", "video_info", *self._stored]):
            row["messages"] = plain_chat(row)
            parts = [part for turn in row["messages"] for part in turn["content"]]
            row |= {f"{kind}s": [part[kind] for part in parts if part["type"] == kind] for kind in ("image", "video")}
            ours = {name: row[name] for name in self._ours}
            fields = _apart(self._fields(row), {"id", *ours}, "response_")
            taken = {"id", *ours, *fields, *self._declared}
            yield {"id": row["id"]} | _apart(json.loads(row["input"]), taken, "input_") | fields | ours

    def _fields(self, row: dict[str, Any]) -> dict[str, Any]:
        """Of a structured reply that is a whole object."""
        value = json.loads(row["response"]) if self._structured and row["finish_reason"] == "stop" else None
        return value if isinstance(value, dict) else {}

    def schema(self) -> pa.Schema:
        """A pass over all rows, since any one may bring a new column or type. Mixed or nested values become JSON."""
        kinds: dict[str, set[str]] = {"id": set()}
        for row in self:
            for name, value in row.items():
                kinds.setdefault(name, set()).update([] if value is None else [_kind(value)])
        names = [name for name in kinds if name not in self._ours] + self._ours
        return pa.schema({name: _TYPES.get(frozenset(kinds.get(name, ())), pa.string()) for name in names})


def _has_any(output: Output, column: str) -> bool:
    return any(row.get(column) for row in output.rows("data", ["finish_reason", column]))


def _apart(columns: dict[str, Any], taken: set[str], prefix: str) -> dict[str, Any]:
    """The columns, under names that are not taken."""

    def free(name: str) -> str:
        return free(prefix + name) if name in taken or name in columns else name

    return {free(name) if name in taken else name: value for name, value in columns.items()}


def _kind(value: Any) -> str:
    if type(value) is int:
        return "int" if abs(value) <= 2**53 else "long" if abs(value) < 2**63 else "huge"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "texts"
    return type(value).__name__


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _spreadsheet_cell(value: Any) -> str | None:
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return _text(value)
