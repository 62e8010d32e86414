"""A job's real stages, run in this process."""

import asyncio
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from pipeline import Config
from pipeline.config.parts import make_worker
from pipeline.execute.flow.block import Block
from pipeline.execute.resources import Node, plan_resources
from pipeline.execute.row import ActiveRow
from stages.chat.compose import Compose
from stages.core.apply import apply, apply_concurrently
from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.record import Record
from stages.engines.checkpoint import find_checkpoint


def make_config(model="unused", path="unused", output="unused", **sections):
    base = {"input": {"path": path}, "model": {"name": model}, "output": {"path": str(output)}}
    if not isinstance(path, str | list):
        base["input"]["path"] = str(path)
    for name, section in sections.items():
        name = name.removesuffix("_")
        base[name] = base.get(name, {}) | section if isinstance(section, dict) else section
    return Config.model_validate(base)


def composed(columns, row_id="row", root="/data", config=None, **sections):
    config = config or make_config(**sections)
    record = Record(row_id)
    try:
        Compose(config.input, config.prompt)(record, columns, root)
    except RowError as error:
        record.fail("render", error)
    return record


def fetched(records, fetch):
    async def run():
        try:
            await apply_concurrently(fetch, records)
        finally:
            await fetch.close()

    asyncio.run(run())
    return records


class Harness:
    def __init__(self, model, **sections):
        self.config = make_config(model, **sections)
        self.job = make_worker(self.config, find_checkpoint(self.config.model))
        self.meter = Meter()
        self.stages = self.job.cpu_stages(self.meter)

    def record(self, columns, row_id="row", **generation):
        """The row as the engine's actor receives it."""
        (record,) = fetched([composed(columns, row_id, config=self.config)], self.job.fetch(self.meter))
        apply(self.stages, record, self.meter)
        if generation:
            record.request = replace(record.request, options=record.request.options.model_copy(update=generation))
        return (
            Block.from_arrow(Block([ActiveRow(row_id, None, [], records={"": record})]).to_arrow()).rows[0].records[""]
        )

    @contextmanager
    def engine(self):
        plan = plan_resources(self.config.pools, [Node(2)], 1)
        engine = self.job.engine(replace(plan, engine_threads=self.config.resources.engine_threads or 1), self.meter)
        with asyncio.Runner() as self.runner:
            try:
                yield engine
            finally:
                if closing := engine.close():
                    self.runner.run(closing)

    def answer(self, records, engine=None):
        with nullcontext(engine) if engine else self.engine() as engine:
            self.runner.run(apply_concurrently(engine, records))
        return records


def completions(records):
    assert [record.failure for record in records] == [None] * len(records)
    return [record.reply.completion_token_ids for record in records]
