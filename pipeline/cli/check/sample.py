"""The rows that `check` tries. In a later step, stand-ins take the place of the replies that it reads."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.config.recipe import StepConfig
from pipeline.inputs.listing import list_input
from pipeline.plan.records import Outcome, RecordMaker
from pipeline.plan.scan import Scan
from pipeline.plan.work import Input
from pipeline.store.files import Output
from pipeline.store.manifest import prefix_of
from pipeline.store.sql import Database
from stages.chat.filters import expression
from stages.core.record import Record

_BY_TYPE: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True}


class SampleOfInput:
    def __init__(self, steps: list[StepConfig], source: Input) -> None:
        self._steps, self._source, self.rows = steps, source, source.rows

    def records(self, step: StepConfig, count: int) -> tuple[list[Record], list[str]]:
        """The rows with the lowest hashes: spread over the whole input, and the same each time. And notices."""
        reading, scan = step.reading, self._source.scan
        notices = [*(scan.notices() if step is self._steps[0] else ()), *scan.check(reading)]
        if reading.mode.reads:
            notices.append(f"Stand-ins take the place of the replies of {', '.join(reading.mode.reads)}.")
        if reading.filter and expression(reading.filter).names & {"row", *reading.mode.reads} and reading.mode.reads:
            notices.append(f"Its filter turns on those replies, so it is not applied here: {reading.filter}")
            reading = replace(reading, filter=None)
        make, replies = RecordMaker(reading), {one.name: _stand_in(one) for one in self._steps}
        lists = self._source.lists_of(f"from {self._source.table} order by md5(id) limit {count}")
        listed = (one for work in lists.values() for one in work.read(reading))
        return [make(one.id, one.row, one.fingerprint, replies) for one in listed], notices


@contextmanager
def sample_of_input(steps: list[StepConfig], output: Output) -> Iterator[SampleOfInput]:
    """It is scanned in this process, and nothing is written to the output."""
    reading = steps[0].reading
    listing = list_input(reading.input, partial(output.holds, prefixes=[prefix_of(step.name) for step in steps]))
    with tempfile.TemporaryDirectory() as folder, Database() as database:
        (scan := Scan(listing, reading, Output(folder)).finish()).check(reading)
        yield SampleOfInput(steps, Input(scan, database))


class _Anything(str):
    """What a function returns has no known shape, so any field of it is taken to be there."""

    def __getitem__(self, _: Any) -> "_Anything":
        return self


def _stand_in(step: StepConfig) -> Outcome:
    generation, text = step.config.generation, f"[the reply of {step.name}]"
    if generation.json_schema is not None:
        return Outcome("result", json.dumps(_instance(generation.json_schema, step.name)), "json")
    return Outcome("result", _Anything(text) if step.is_function else (generation.choices or [text])[0], "text")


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
