"""Gathers, for each shard, what the steps that a step reads have stored for its rows."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline.planning import joins
from pipeline.planning.input_index import Surveyed
from pipeline.planning.ledger import sides_of
from pipeline.planning.planner import Planner
from pipeline.planning.replies import Outcome, failed
from pipeline.planning.stored_index import Wanted, index_stored
from pipeline.planning.work import Work
from pipeline.store.id_index import Index, entries, keys_of, merged
from pipeline.store.output import Output
from pipeline.store.shelf import Shelved
from stages.core.record import RETURNED_TEXT

_COLUMNS = {"data": ["id", "response", "prompt"], "errors": ["id", "error", "message", "retryable"], "skipped": ["id"]}


@dataclass(frozen=True)
class EarlierStep:
    name: str
    output: Output
    settings: tuple[str, ...]
    pending: dict[int, Work]  # by shard: what it is about to do, in the same pass


_Source = tuple[str, Output, list[str], Work | None]  # a step's name, its parts with a shard's rows, and its work


def gather_replies(
    steps: list[EarlierStep], surveyed: list[Surveyed], planner: Planner, output: Output
) -> list[Shelved]:
    sources: list[list[_Source]] = [[] for _ in surveyed]
    for step in steps:
        stored = index_stored(step.output, planner, Wanted(step.settings))
        sides, ranges = sides_of(surveyed, stored)
        parts = defaultdict(list)
        for shard, group, number in sorted(set().union(*planner.map(partial(joins.locate, sides), ranges))):
            parts[shard].append(stored[group].parts[number])
        for shard, own in enumerate(sources):
            own.append((step.name, step.output, parts[shard], step.pending.get(shard)))
    tasks = [(one.index, own, planner.scratch(output)) for one, own in zip(surveyed, sources, strict=True)]
    return planner.map(_gather, tasks)


def _gather(given: tuple[Shelved, list[_Source], Shelved]) -> Shelved:
    index, sources, place = given
    rows = Index([entries(merged([index.entries()["key"]]))])
    replies: defaultdict[str, dict[str, Outcome]] = defaultdict(dict)
    for name, output, parts, work in sources:
        pending = Index([entries(work.keys)] if work else [])
        for part in parts:
            for batch in output.batches(part, _COLUMNS[part.partition("/")[0]]):
                keys = keys_of(batch["id"].to_pylist())
                for row in batch.filter(rows.find(keys)[0] & ~pending.find(keys)[0]).to_pylist():
                    replies[row["id"]][name] = _outcome(row)
    return place.written(json.dumps(replies).encode())


def _outcome(row: dict[str, Any]) -> Outcome:
    if row.get("prompt") == RETURNED_TEXT:
        return [row["response"]]
    return failed(row["error"], row["message"], row["retryable"]) if "error" in row else row.get("response")
