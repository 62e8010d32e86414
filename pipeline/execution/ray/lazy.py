"""Our stages as two more of the user's own Ray Data pipeline: one on CPU actors, and one on the engines."""

import hashlib
import pickle
from typing import Any

import pyarrow as pa

from pipeline.execution.chain import StepJob
from pipeline.execution.in_memory import Chains
from pipeline.execution.job import Job
from pipeline.execution.ray import nodes
from pipeline.execution.ray.graph import strategy_of
from pipeline.execution.shared_pass import SharedPass
from pipeline.planning.resources import ResourceOptions, ResourcePlan, plan_resources
from pipeline.sources.in_memory import rows_of, with_columns
from pipeline.terminal import say
from stages.core.apply import apply, apply_concurrently
from stages.core.meter import Meter
from stages.io.event_loop import BackgroundLoop

_CHAIN = "__panscan"


def apply_lazily(rows: Any, steps: list[StepJob], lead: Job, resources: ResourceOptions) -> Any:
    plan = plan_resources(resources, nodes.alive(), 2**40, can_grow=True)
    job, batches = SharedPass.of(steps, lead), {"batch_size": plan.block_rows, "batch_format": "pyarrow"}
    # The user's own stages may each need a whole CPU, so ours ask for none.
    rows = rows.map_batches(Prepare, fn_constructor_args=(job,), compute=strategy_of(plan.cpu), num_cpus=0, **batches)
    engines = {"compute": strategy_of(plan.engine), "num_cpus": 0, "num_gpus": plan.gpus_per_engine}
    rows = rows.map_batches(Generate, fn_constructor_args=(job, plan), **engines, **batches)
    rows.context.execution_options.preserve_order = True
    return rows


class _Actor:
    def __init__(self, job: SharedPass) -> None:
        self._chains, self._meter, self._loop = Chains(job.steps), Meter(), BackgroundLoop()
        self._said: set[str] = set()

    def _say_notices(self) -> None:
        for notice in set(self._meter.take().notices) - self._said:
            self._said.add(notice)
            say(f"Note: {notice}")


class Prepare(_Actor):
    def __init__(self, job: SharedPass) -> None:
        super().__init__(job)
        self._fetch, self._stages = job.fetch(self._meter), job.cpu_stages(self._meter)

    def __call__(self, table: pa.Table) -> pa.Table:
        # A row has no position here, so its content stands for its id, on which its random numbers depend.
        chains = [self._chains(hashlib.sha256(repr(row).encode()).hexdigest()[:16], row) for row in rows_of(table)]
        for chain in chains:
            chain.start_what_can(self._chains.steps)
        self._loop.run(apply_concurrently(self._fetch, list(chains)))
        for chain in chains:
            apply(self._stages, chain, self._meter)
        self._say_notices()
        return table.append_column(_CHAIN, pa.array(map(pickle.dumps, chains), pa.large_binary()))


class Generate(_Actor):
    def __init__(self, job: SharedPass, plan: ResourcePlan) -> None:
        super().__init__(job)
        self._engine = job.engine(plan, self._meter)

    def __call__(self, table: pa.Table) -> pa.Table:
        chains = list(map(pickle.loads, table[_CHAIN].to_pylist()))
        self._loop.run(apply_concurrently(self._engine, chains))
        self._say_notices()
        return with_columns(table.drop_columns(_CHAIN), self._chains.table(list(map(self._chains.answer, chains))))
