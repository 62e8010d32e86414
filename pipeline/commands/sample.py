"""The rows that `check` tries. In a later step, stand-ins take the place of the replies that it reads."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.config.recipe import Step
from pipeline.planning.input_checks import check_columns
from pipeline.planning.plan import survey_input
from pipeline.planning.records import RecordMaker
from pipeline.planning.replies import Outcome, with_replies
from pipeline.planning.work import Selection, Work, selected_rows
from pipeline.store.id_index import merged
from pipeline.store.output import Output
from stages.chat.filters import expression
from stages.core.record import Record

_BY_TYPE: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True}


class SampleOfInput:
    def __init__(self, steps: list[Step], output: Output) -> None:
        self._steps = steps
        self._survey = survey_input(steps[0].reading, steps[0].config.fetch, output, [step.name for step in steps])
        self.rows = self._survey.rows

    def records(self, step: Step, count: int) -> tuple[list[Record], list[str]]:
        """The rows with the lowest hashes: spread over the whole input, and the same each time. And notices."""
        reading, work, is_first = step.reading, self._survey.work, step is self._steps[0]
        notices = list(self._survey.notices) if is_first else check_columns(self._survey.surveyed, reading)
        if reading.mode.reads:
            notices.append(f"Stand-ins take the place of the replies of {', '.join(reading.mode.reads)}.")
        if reading.filter and expression(reading.filter).names & {"row", *reading.mode.reads} and reading.mode.reads:
            notices.append(f"Its filter turns on those replies, so it is not applied here: {reading.filter}")
            reading = replace(reading, filter=None)
        functions = [one.name for one in self._steps if one.is_function and one.name in reading.mode.reads]
        replies: dict[str, Outcome] = {one.name: _stand_in(one) for one in self._steps}
        make, chosen, records = RecordMaker(reading), merged(part.keys[:count] for part in work)[:count], []
        for part in work:
            entries = part.entries()
            selection = Selection(Work.of(part.shard, entries[np.isin(entries["key"], chosen)]))
            rows = selected_rows(part.shard, reading, [selection])
            for row_id, row in rows:
                row = with_replies(row, reading, replies)
                row.columns |= {name: _Anything(replies[name]) for name in functions}
                records.append(make(row_id, row))
        return records, notices


class _Anything(str):
    """What a function returns has no known shape, so any field of it is taken to be there."""

    def __getitem__(self, _: Any) -> "_Anything":
        return self


def _stand_in(step: Step) -> str:
    generation = step.config.generation
    if generation.json_schema is not None:
        return json.dumps(_instance(generation.json_schema, step.name))
    return generation.choices[0] if generation.choices else f"[the reply of {step.name}]"


def _instance(schema: Any, name: str) -> Any:
    if not isinstance(schema, dict):
        return f"[{name}]"
    if schema.get("enum"):
        return schema["enum"][0]
    if "properties" in schema:
        return {key: _instance(inner, f"{name}.{key}") for key, inner in schema["properties"].items()}
    if "items" in schema:
        return [_instance(schema["items"], name)]
    return _BY_TYPE.get(str(schema.get("type")), f"[{name}]")
