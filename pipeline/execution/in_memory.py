"""A job's steps on rows that a program holds, with no output folder."""

import os
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from pipeline.execution.chain import Chain, StepJob
from pipeline.planning.input_checks import check_columns
from pipeline.planning.input_index import Findings, Surveyed
from pipeline.sources.reading import Arrange
from pipeline.sources.row import File, Row, Shard
from pipeline.store.schema import storable
from pipeline.store.shelf import Shelved
from stages.io.address import redact

CUT = "was cut"  # in an answer, beside its columns
_CHECKED_ROWS = 64


class Chains:
    """Makes rows into chains, and finished chains into columns."""

    def __init__(self, steps: list[StepJob]) -> None:
        self.steps = steps
        reading = steps[0].job.reading
        self._file = File(os.path.join(reading.folder, "rows"), "rows")
        self._arrange = Arrange(reading, self._file)

    def __call__(self, place: str, columns: dict[str, Any]) -> Chain:
        row = Row(self._file, place, columns)
        return Chain(self._arrange(row), row=row, numbers=list(range(len(self.steps))))

    def checked(self, rows: Iterable[dict[str, Any]], names: list[str]) -> tuple[Iterable[Chain], list[str]]:
        """Raises as a run would before it loads its model, by the first rows. Also gives notices."""
        chains, found = (self(f"row={number}", row) for number, row in enumerate(rows)), Findings()
        first = list(islice(chains, _CHECKED_ROWS))
        for row in (one.row for one in first if one.row):
            found.note(row, self.steps[0].job.reading.input)
            found.sample.note(row, self.steps[0].make)
        found.columns |= dict.fromkeys(map(str, names))
        surveyed = [Surveyed(Shard("", []), found, Shelved(None, ""), None)]
        notices = [text for step in self.steps if first for text in check_columns(surveyed, step.job.reading)]
        return chain(first, chains), [*found.notices, *found.sample.notices, *notices]

    def answer(self, finished: Chain) -> dict[str, Any]:
        """`response` is that of the last step that has one."""
        records = [finished.steps[number] for number in finished.numbers]
        replies = [record.reply for record in records if record.reply]
        failures = [record.failure for record in records if record.failure and not (record.skipped and replies)]
        own: dict[str, Any] = {
            step.name: r.reply and r.reply.text for step, r in zip(self.steps, records, strict=True) if step.name
        }
        if failures:
            failure = min(failures, key=lambda one: one.kind == "skipped")
            return own | {"error": f"{failure.kind}: {redact(failure.message)}"}
        own[CUT] = any(reply.finish_reason != "stop" for reply in replies)
        return own | {
            "response": replies[-1].text,
            "responses": replies[-1].samples,
            "reasoning": replies[-1].reasoning,
        }

    def table(self, answers: list[dict[str, Any]], reasoning: bool = False) -> pa.Table:
        names = [*(step.name for step in self.steps if step.name), "response", "error", *["reasoning"] * reasoning]
        several = self.steps[-1].job.engine_settings.generation.n > 1
        schema = pa.schema(
            dict.fromkeys(names, pa.string()) | ({"responses": pa.list_(pa.string())} if several else {})
        )
        rows = [
            {name: storable(value) if isinstance(value, str) else value for name, value in answer.items()}
            for answer in answers
        ]
        return pa.Table.from_pylist(rows, schema)
