"""Our stages as two more of the user's own Ray Data pipeline: one on CPU actors, and one on the engines."""

import hashlib
import pickle
from typing import Any

import pyarrow as pa

from pipeline.execute.in_memory import InMemory
from pipeline.execute.ray import nodes
from pipeline.execute.ray.actors import all_of
from pipeline.execute.ray.graph import strategy_of
from pipeline.execute.resources import ResourceOptions, plan_resources
from pipeline.execute.runner import Runner
from pipeline.execute.step import Pass
from pipeline.inputs.in_memory import rows_of, with_columns
from pipeline.terminal import say
from stages.core.meter import Meter
from stages.io.event_loop import BackgroundLoop

_ROW = "__panscan"


def apply_lazily(rows: Any, steps: Pass, resources: ResourceOptions) -> Any:
    plan = plan_resources(resources, nodes.alive(), 2**40, can_grow=True)
    both = {"batch_size": plan.block_rows, "batch_format": "pyarrow", "fn_constructor_args": (steps.placed(plan),)}
    # The user's own stages may each need a whole CPU, so ours ask for none.
    rows = rows.map_batches(Prepare, compute=strategy_of(plan.cpu), num_cpus=0, **both)
    rows = rows.map_batches(
        Generate, compute=strategy_of(plan.engine), num_cpus=0, num_gpus=plan.gpus_per_engine, **both
    )
    rows.context.execution_options.preserve_order = True
    return rows


class _Actor:
    def __init__(self, steps: Pass) -> None:
        self._steps, self._table, self._runner, self._loop = steps, InMemory(steps), Runner(Meter()), BackgroundLoop()
        self._said: set[str] = set()

    def _say_notices(self) -> None:
        for notice in set(self._runner.meter.take().notices) - self._said:
            self._said.add(notice)
            say(f"Note: {notice}")


class Prepare(_Actor):
    def __call__(self, table: pa.Table) -> pa.Table:
        # A row has no position here, so its content stands for its id, on which its random numbers depend.
        rows = [self._table.row(hashlib.sha256(repr(row).encode()).hexdigest()[:16], row) for row in rows_of(table)]
        self._loop.run(all_of([self._runner.fetch(self._steps, self._steps.started(row)) for row in rows]))
        for row in rows:
            self._runner.prepare(self._steps, row)
        self._say_notices()
        return table.append_column(_ROW, pa.array(map(pickle.dumps, rows), pa.large_binary()))


class Generate(_Actor):
    def __init__(self, steps: Pass) -> None:
        super().__init__(steps)
        self._runner.load_engines(steps)

    def __call__(self, table: pa.Table) -> pa.Table:
        rows = list(map(pickle.loads, table[_ROW].to_pylist()))
        self._loop.run(all_of([self._runner.finish(self._steps, row) for row in rows]))
        self._say_notices()
        return with_columns(table.drop_columns(_ROW), self._table.columns(list(map(self._table.answer, rows))))
