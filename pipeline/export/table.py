"""An output as one flat table: a row for each id, in the input's order, with the input's columns beside the reply."""

import base64
import json
import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.export.chats import plain_chat, without_examples
from pipeline.export.input_order import Input
from pipeline.store.id_index import contains, key_of, merged
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.whole import replies_in, steps_in
from stages.chat.compose import as_json
from stages.chat.expressions import fields_in
from stages.core.errors import UsageError

_RESULT = ["response", "finish_reason", "prompt_tokens", "completion_tokens"]
_ON_REQUEST = {"logprobs": "mean_logprob", "second_try": "tries", "rank": "option_logprobs"}  # by their keys
_IF_ANY = ["reasoning", "responses"]
_TYPES = {
    frozenset({"bool"}): pa.bool_(),
    frozenset({"float"}): pa.float64(),
    frozenset({"float", "int"}): pa.float64(),
    frozenset({"int"}): pa.int64(),
    frozenset({"long"}): pa.int64(),
    frozenset({"int", "long"}): pa.int64(),
    frozenset({"texts"}): pa.list_(pa.string()),
}


class Table:
    def __init__(self, output: Output, typed: bool = False) -> None:
        """With `typed`, the columns of a parquet input keep their types and values."""
        self.notes: list[str] = []
        self._manifest = manifest = Manifest.require(output)
        generation = manifest.config["generation"]
        self._is_structured = generation["json_schema"] is not None and not manifest.steps
        self._declared = (generation["json_schema"] or {}).get("properties", {}) if self._is_structured else {}
        self._stored = _RESULT + [column for key, column in _ON_REQUEST.items() if generation[key]]
        self._stored = [*manifest.steps, *_RESULT[1:]] if manifest.steps else self._stored
        self._filled: set[str] = set()  # those of our columns that some row has a value in
        self._fields: dict[str, None] = {}
        self._types: dict[str, pa.DataType] = {}
        self._id_column = ""
        self._without_result = bytearray()  # their keys
        self._index = sqlite3.connect("")  # a temporary file, so memory stays flat
        weakref.finalize(self, self._index.close)
        self._index.execute("create table rows (id primary key, row)")
        self._index.execute("create table places (id unique, originals)")
        self._index.executemany("insert into rows values (?, ?)", self._read(output))
        self._find_places(output, typed)
        shown = [name for name in ("images", "videos", "messages") if name in {"images", *self._filled}]
        self._ours = shown + self._stored + [name for name in (*_IF_ANY, "error", "skipped") if name in self._filled]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self._flat(*found) for found in self._in_order())

    def row(self, row_id: str) -> dict[str, Any]:
        query = "select id, row, originals from rows left join places using (id) where id = ?"
        return self._flat(*_loaded(*self._index.execute(query, (row_id,)).fetchone()))

    def schema(self) -> pa.Schema:
        """A pass over all rows, since any one may bring a new column or type. Mixed or nested values become JSON."""
        kinds: dict[str, set[str]] = {"id": set()}
        for row in self:
            for name, value in row.items():
                kinds.setdefault(name, set()).update([] if value is None else [_kind(value)])
        types = {name: _TYPES.get(frozenset(found), pa.string()) for name, found in kinds.items()}
        types |= {self._name_of(name, self._types): kind for name, kind in self._types.items()}
        names = [name for name in kinds if name not in self._ours] + self._ours
        return pa.schema({name: types.get(name, pa.string()) for name in names})

    def _read(self, output: Output) -> Iterator[tuple[str, str]]:
        has_chats = bool(self._manifest.counts.get("chats"))
        columns = ["id", "input", "messages", "video_info", "steps", *self._stored, *_IF_ANY, *["images"] * has_chats]
        for folder in ("data", "errors", "skipped"):
            for row in output.rows(
                folder, columns if folder == "data" else ["id", "input", "error", "message", "steps"]
            ):
                ours = self._result(row, has_chats) if folder == "data" else {"skipped": folder == "skipped"}
                ours |= {"error": f"{row['error']}: {row['message']}"} if folder == "errors" else {}
                self._without_result += key_of(row["id"]) if folder != "data" else b""
                fields = self._fields_of(row, ours)
                self._filled.update(name for name, value in ours.items() if value)
                self._fields.update(dict.fromkeys(fields))
                yield row["id"], json.dumps([json.loads(row["input"]), fields, ours])

    def _result(self, row: dict[str, Any], has_chats: bool) -> dict[str, Any]:
        chat = plain_chat(row := without_examples(row, self._manifest))
        parts = [part for turn in chat for part in turn["content"]]
        for part, image in zip((one for one in parts if one["type"] == "image"), row.get("images", ()), strict=False):
            if not image["path"]:  # so that the chat can be an input again
                part["image"] = f"data:application/octet-stream;base64,{base64.b64encode(image['bytes']).decode()}"
        media = {f"{kind}s": [part[kind] for part in parts if part["type"] == kind] for kind in ("image", "video")}
        return media | {"messages": chat if has_chats else None} | {n: row.get(n) for n in (*self._stored, *_IF_ANY)}

    def _fields_of(self, row: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
        """Of structured replies that are whole objects. It also gives `ours` each step's reply."""
        if not self._manifest.steps:
            value = fields_in(row["response"]) if self._is_structured and "response" in row else None
            return value if isinstance(value, dict) else {}
        fields, outcomes = dict[str, Any](), steps_in(row)
        ours |= dict.fromkeys(_IF_ANY)
        for step, reply in replies_in(row, self._manifest).items():
            ours[step] = reply
            fields |= {f"{step}_{name}": value for name, value in reply.items()} if isinstance(reply, dict) else {}
            fields |= {f"{step}_responses": samples} if (samples := outcomes.get(step, {}).get("responses")) else {}
        return fields

    def _find_places(self, output: Output, typed: bool) -> None:
        try:
            source = Input(output)
            types = source.types() if typed else {}
            media = {*source.options.media_columns(types), source.options.messages, "messages", "conversations"}
            names = [name for name in types if name not in media]
            kept = (
                (i, pickle.dumps({n: row.get(n) for n in names}) if names else None) for i, row in self._met(source)
            )
            self._index.executemany("insert or ignore into places values (?, ?)", kept)
        except UsageError as error:
            self._index.execute("delete from places")
            self.notes.append(f"The input cannot be read now, so the rows are in the order of their ids: {error}")
            return
        (lost,) = self._index.execute("select count(*) from rows where id not in (select id from places)").fetchone()
        self.notes += [f"{lost:,} row(s) were not found in the input as it is now, and come last."] if lost else []
        self._id_column, edited = source.options.id_column or "", set[str]()
        for _, (stored, _, _), originals in self._in_order() if names else ():
            edited.update(name for name in names if not self._is_as_stored(name, stored, originals))
        self._types = {name: types[name] for name in names if name not in edited}
        if edited - {self._id_column}:
            self.notes.append(f"Not as in the input now, so not of its type: {', '.join(sorted(edited))}.")

    def _met(self, source: Input) -> Iterator[tuple[str, dict[str, Any]]]:
        """The input's rows. One that has no result gets its images' addresses, which its stored row lacks."""
        lacking = merged([np.frombuffer(self._without_result, "S16")])
        for row_id, row in source.rows():
            if len(lacking) and contains(lacking, key_of(row_id)):
                (stored,) = self._index.execute("select row from rows where id = ?", (row_id,)).fetchone()
                (parts := json.loads(stored))[2]["images"] = source.addresses_in(row)
                self._index.execute("update rows set row = ? where id = ?", (json.dumps(parts), row_id))
            yield row_id, row.columns

    def _is_as_stored(self, name: str, stored: dict[str, Any], originals: dict[str, Any] | None) -> bool:
        if originals is None:
            return False
        text = as_json({name: originals[name]})
        return "***" not in text and (name not in stored or json.loads(text)[name] == stored[name])  # or it is masked

    def _in_order(self) -> Iterator[tuple[str, Any, dict[str, Any] | None]]:
        placed = "select id, row, originals from places cross join rows using (id) order by places.rowid"
        others = "select id, row, null from rows where id not in (select id from places) order by id"
        return (_loaded(*found) for query in (placed, others) for found in self._index.execute(query))

    def _flat(self, row_id: str, parts: Any, originals: dict[str, Any] | None) -> dict[str, Any]:
        columns, fields, ours = parts
        columns |= {name: (originals or {})[name] for name in self._types}
        own = {self._name_of(name, columns): value for name, value in columns.items()}
        taken = {"id", *self._ours}
        fields = {_free(name, taken, fields, "response_"): value for name, value in fields.items()}
        return (
            {"id": row_id}
            | own
            | fields
            | {name: ours.get(name, False if name == "skipped" else None) for name in self._ours}
        )

    def _name_of(self, name: str, columns: dict[str, Any]) -> str:
        """Of one of the input's columns."""
        if name == "id" == self._id_column:
            return name
        is_taken = name == "id" or name in self._ours or name in self._fields or name in self._declared
        return (
            _free(f"input_{name}", self._fields.keys() | self._ours | columns.keys(), {}, "input_")
            if is_taken
            else name
        )


def fitted(rows: Iterable[dict[str, Any]], schema: pa.Schema) -> Iterator[dict[str, Any]]:
    """With JSON for the values of a text column that are not text."""
    texts = {field.name for field in schema if field.type == pa.string()}
    return ({name: as_text(value) if name in texts else value for name, value in row.items()} for row in rows)


def _loaded(row_id: str, row: str, originals: bytes | None) -> tuple[str, Any, dict[str, Any] | None]:
    return row_id, json.loads(row), pickle.loads(originals) if originals else None


def _free(name: str, taken: set[str], others: dict[str, Any], prefix: str) -> str:
    """The name, or one like it that is not taken."""
    if name not in taken:
        return name
    while name in taken or name in others:
        name = prefix + name
    return name


def _kind(value: Any) -> str:
    if type(value) is int:
        return "int" if abs(value) <= 2**53 else "long" if abs(value) < 2**63 else "huge"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "texts"
    return type(value).__name__


def as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
