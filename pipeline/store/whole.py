"""The folders of a job's steps as one output, with a row for each id.

A row has failed if any step failed it, and is skipped if every step skipped it. Otherwise it is the row of the first
step that has a result. Each has one more column, `steps`: JSON, with what each step made of it.
"""

import json
import sqlite3
import weakref
from collections.abc import Iterator
from functools import cached_property, reduce
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.store import schema
from pipeline.store.id_index import Keys, keys_of, merged
from pipeline.store.manifest import Manifest
from pipeline.store.output import Folder, Output
from pipeline.store.snapshot import Snapshot
from stages.chat.expressions import fields_in
from stages.core.record import RETURNED_TEXT

_OF_A_STEP = ("response", "responses", "finish_reason", "error", "message", "is_text")
_TOKENS = ("prompt_tokens", "completion_tokens")
_READ = ["id", "input", *_OF_A_STEP, *_TOKENS, "stage", "retryable", "prompt"]
_AT_ONCE = 512


class Whole(Snapshot):
    def __init__(self, output: Output) -> None:
        super().__init__(output)
        folders = {name: Output(f"{output.address}/{name}") for name in Manifest.require(self).steps}
        self.steps = {name: Snapshot(folder) for name, folder in folders.items() if Manifest.load(folder)}
        self.members = list(self.steps.values())

    def sizes(self, folder: Folder) -> dict[str, int]:
        if folder != "data":
            return {f"{folder}/whole": 0}
        return {
            f"{name}/{part}": size for name, step in self.steps.items() for part, size in step.sizes(folder).items()
        }

    def batches(self, part: str, columns: list[str] | None = None, rows: int = 8192) -> Iterator[pa.RecordBatch]:
        first, _, rest = part.partition("/")
        if rest == "whole":
            found: Iterator[dict[str, Any]] = (
                json.loads(row) for (row,) in self._index.execute("select row from whole where place = ?", (first,))
            )
            found = self._former() if first == "replaced" else found
            while some := list(islice(found, rows)):
                batch = pa.RecordBatch.from_pylist(some)
                yield batch.select([name for name in columns or batch.schema.names if name in batch.schema.names])
        elif first in self.steps:
            for batch in self.steps[first].batches(rest, columns and list({"id", *columns}), min(rows, _AT_ONCE)):
                yield self._joined(first, batch, columns)
        else:
            yield from super().batches(part, columns, rows)

    def _former(self) -> Iterator[dict[str, Any]]:
        """Rows as they may have been: with one step's old reply, and with every step's latest old one."""
        index = self._index
        index.execute("create table if not exists former (id, step, row)")
        index.execute("delete from former")
        for name, step in self.steps.items():
            rows = ((row["id"], name, json.dumps(row)) for row in _read(step, "replaced"))
            index.executemany("insert into former values (?, ?, ?)", rows)
        query = "select id, step, former.row, whole.row from former join whole using (id) order by id, former.rowid"
        for _, found in groupby(index.execute(query), lambda one: one[0]):
            latest: dict[str, Any] = {}
            for _, name, old, now in found:
                latest[name], whole = json.loads(old), json.loads(now) | {"finish_reason": "stop"}
                yield whole | {"steps": json.dumps(steps_in(whole) | {name: latest[name]})}
            yield whole | {"steps": json.dumps(steps_in(whole) | latest)}

    def _joined(self, step: str, batch: pa.RecordBatch, columns: list[str] | None) -> pa.RecordBatch:
        ids = batch["id"].to_pylist()
        query = f"select id, row from whole where place = ? and id in ({','.join('?' * len(ids))})"
        found = {row_id: json.loads(row) for row_id, row in self._index.execute(query, (step, *ids))}
        batch = batch.filter(pa.array([row_id in found for row_id in ids], pa.bool_()))
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name in ("input", "steps", "finish_reason", *_TOKENS):
            kind = pa.int64() if name in _TOKENS else pa.string()
            arrays[name] = pa.array([found[row_id][name] for row_id in ids if row_id in found], kind)
        return pa.record_batch({name: array for name, array in arrays.items() if not columns or name in columns})

    @cached_property
    def _index(self) -> sqlite3.Connection:
        index = sqlite3.connect("", check_same_thread=False)  # a temporary file, so memory stays flat
        weakref.finalize(self, index.close)
        index.execute("create table outcomes (id, step, row)")
        index.execute("create table whole (id primary key, place, row)")
        for name, step in self.steps.items():
            rows = (row for folder in schema.OUTCOMES for row in _read(step, folder))
            index.executemany("insert into outcomes values (?, ?, ?)", ((r["id"], name, json.dumps(r)) for r in rows))
        by_id = groupby(index.execute("select id, step, row from outcomes order by id, rowid"), lambda found: found[0])
        wholes = (_whole({step: json.loads(row) for _, step, row in found}) for _, found in by_id)
        index.executemany("insert into whole values (?, ?, ?)", ((r["id"], at, json.dumps(r)) for at, r in wholes))
        return index


def _read(step: Output, folder: Folder) -> Iterator[dict[str, Any]]:
    return (
        row | {"is_text": True} if row.pop("prompt", "") == RETURNED_TEXT else row for row in step.rows(folder, _READ)
    )


def steps_in(row: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name. A step that skipped the row has an empty dict."""
    return json.loads(row.get("steps") or "{}")


def shown_reply(row: dict[str, Any]) -> str:
    """For a person: the reply, its samples, or a line for each step."""
    if steps := steps_in(row):
        return "\n".join(f"{name}: {_shown_outcome(outcome)}" for name, outcome in steps.items())
    return "\n".join(f"{n}. {text}" for n, text in enumerate(row.get("responses") or [], 1)) or row["response"]


def _shown_outcome(outcome: dict[str, Any]) -> str:
    if "response" not in outcome:
        return f"[failed: {outcome['error']}]" if outcome else "[skipped]"
    return ("" if (reason := outcome["finish_reason"]) == "stop" else f"[cut: {reason}] ") + shown_reply(outcome)


def replies_in(row: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
    """Each step's reply as a later step would read it, or null."""
    outcomes, found = steps_in(row), {}
    for step in manifest.config.get("steps", ()):
        outcome, generation = outcomes.get(step["name"], {}), manifest.config["generation"] | step["generation"]
        is_json = not outcome.get("is_text") if step["function"] else generation["json_schema"] is not None
        reply = outcome.get("response")
        found[step["name"]] = fields_in(reply) if reply and is_json and not step["generation"].get("choices") else reply
    return found


def _whole(steps: dict[str, dict[str, Any]]) -> tuple[str, dict[str, Any]]:
    """Its place, which is a folder or the step whose row stands for it, and its own columns."""
    first = next(iter(steps.values()))
    outcomes = {name: {key: row[key] for key in _OF_A_STEP if key in row} for name, row in steps.items()}
    whole = {"id": first["id"], "input": first["input"], "steps": json.dumps(outcomes)}
    for name, row in steps.items():
        if "error" in row:
            cause = {key: row[key] for key in ("error", "message", "retryable")}
            return "errors", whole | cause | {"stage": f"{name}: {row['stage']}"}
    if not (results := {name: row for name, row in steps.items() if "response" in row}):
        return "skipped", whole
    reasons = (row["finish_reason"] for row in results.values())
    whole |= {"finish_reason": next((reason for reason in reasons if reason != "stop"), "stop")}
    return next(iter(results)), whole | {name: sum(row[name] or 0 for row in results.values()) for name in _TOKENS}


def count_whole(output: Output, steps: list[str]) -> tuple[int, int]:
    """The rows that have failed, and those that are skipped."""

    def keys(name: str, folder: Folder) -> Keys:
        step = Output(f"{output.address}/{name}")
        return merged(keys_of(b["id"].to_pylist()) for part in step.parts(folder) for b in step.batches(part, ["id"]))

    failed = reduce(np.union1d, (keys(name, "errors") for name in steps))
    return len(failed), len(reduce(np.intersect1d, (keys(name, "skipped") for name in steps)))
