"""A job's steps on rows that a program holds, with no output folder."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from pipeline.execute.row import ActiveRow
from pipeline.execute.step import Pass
from pipeline.inputs.reading import Arrange
from pipeline.inputs.row import File, Row
from pipeline.plan.checks import check_columns
from pipeline.plan.records import Outcome
from pipeline.plan.statistics import Statistics
from pipeline.store.fingerprint import storable
from pipeline.store.manifest import PLAIN
from stages.engines.table import FUNCTION

CUT = "was cut"  # in an answer, beside its columns
_CHECKED_ROWS = 64


class InMemory:
    """Makes a table's rows into active ones, and finished ones into columns."""

    def __init__(self, steps: Pass) -> None:
        self._steps = steps.steps
        self._first, *_, self._last = 2 * list(steps.steps.values())
        self._file = File(os.path.join(self._first.reading.folder, "rows"), "rows")
        self._arrange = Arrange(self._first.reading, self._file)

    def row(self, place: str, columns: dict[str, Any]) -> ActiveRow:
        row = Row(self._file, place, columns)
        return ActiveRow(self._arrange(row), row, list(self._steps))

    def checked(self, cells: Iterable[dict[str, Any]], names: list[str]) -> tuple[Iterator[ActiveRow], list[str]]:
        """Raises as a run would before it loads its model, by the first rows. Also gives notices."""
        rows, found = (self.row(f"row={number}", row) for number, row in enumerate(cells)), Statistics()
        first = list(islice(rows, _CHECKED_ROWS))
        for row in (one.source for one in first if one.source):
            found.note(row, self._first.make)
        found.columns |= dict.fromkeys(map(str, names))
        notices = [text for step in self._steps.values() if first for text in check_columns([found], step.reading)]
        return chain(first, rows), [*found.notices, *notices]

    def answer(self, row: ActiveRow) -> dict[str, Any]:
        """`response` is that of the last step that has one."""
        outcomes = {name: Outcome.of(row.records[name]) for name in self._steps}
        values = {name: self._value(name, outcome) for name, outcome in outcomes.items()}
        replies = {name: reply for name in self._steps if (reply := row.records[name].reply)}
        failures = [one for one in outcomes.values() if one.status == "error"] or (
            [] if replies else list(outcomes.values())
        )
        if failures:
            return values | {"response": None, "error": f"{failures[0].error}: {failures[0].message}"}
        name, last = list(replies.items())[-1]
        return values | {
            "response": values[name],
            "responses": last.samples and list(map(storable, last.samples)),
            "reasoning": last.reasoning and storable(last.reasoning),
            CUT: any(reply.finish_reason != "stop" for reply in replies.values()),
        }

    def columns(self, answers: list[dict[str, Any]], reasoning: bool = False) -> dict[str, list[Any]]:
        names = [*(name for name in self._steps if name != PLAIN), "response", "error", *["reasoning"] * reasoning]
        names += ["responses"] * (self._last.worker.engine_settings.generation.n > 1)
        return {name: [answer.get(name) for answer in answers] for name in names}

    def _value(self, step: str, outcome: Outcome) -> Any:
        """What a function returned keeps its type. A model's reply is text."""
        is_function = self._steps[step].worker.engine_settings.model.engine == FUNCTION
        return (
            json.loads(outcome.response or "") if is_function and outcome.response_type == "json" else outcome.response
        )
