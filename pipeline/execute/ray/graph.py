"""The job as a Ray Data graph.

read ──────────────────► fetch ─► decode ─► render ─► pan and scan ─► preprocess ─► generate ─► (sink.py)
Ray tasks                I/O actors └──────────────── CPU actors ────────────────┘  GPU actors
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from pipeline.execute.execution import Execution
from pipeline.execute.ray import internals
from pipeline.execute.ray.actors import ActorConfig, CpuActor, EngineActor, FetchActor
from pipeline.execute.resources import Pool, ResourcePlan
from pipeline.execute.step import Pass
from pipeline.plan.work import Work

QUEUED_BLOCKS = 128  # between two stages, or as many as the engines hold
# By default glibc hands each image's memory back to the system, and the next image faults it in again, page by page.
_ONE_CORE_OF_IMAGES = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "TOKENIZERS_PARALLELISM": "false",
}


def build(
    execution: Execution, plan: ResourcePlan, work: list[Callable[[], Work | None]], status_board: Any
) -> ray.data.Dataset:
    """Each of `work` is called in a read task, and gives that of one shard."""
    steps, options = execution.steps.placed(plan), execution.options

    def through(rows: ray.data.Dataset, actor: type, pool: Pool, **more: Any) -> Any:
        config = ActorConfig(
            execution.run.id,
            pool.calls,
            execution.eager,
            options.stop_after_failures,
            status_board,
            execution.is_served,
        )
        return rows.map_batches(
            actor,
            fn_constructor_args=(steps, config),
            compute=strategy_of(pool),
            num_cpus=pool.cpus,
            batch_size=1,  # one block
            batch_format="pyarrow",
            **more,
        )

    source = _Source(steps, work, plan.block_rows)
    readers = ray.data.TaskPoolStrategy(size=min(plan.readers, len(work)))
    internals.bound_queues(context := _context(), max(QUEUED_BLOCKS, plan.engine.most * plan.engine.calls))
    with ray.data.DataContext.current(context):
        rows = ray.data.read_datasource(
            source, override_num_blocks=len(work), num_cpus=plan.reader_cpus, compute=readers
        )
        rows = through(rows, FetchActor, plan.fetch)
        rows = through(rows, CpuActor, plan.cpu, runtime_env={"env_vars": _ONE_CORE_OF_IMAGES})
        return through(rows, EngineActor, plan.engine, num_gpus=plan.gpus_per_engine)


def strategy_of(pool: Pool) -> Any:
    return ray.data.ActorPoolStrategy(
        min_size=pool.actors,
        max_size=pool.most,
        max_concurrent_calls_per_actor=pool.calls,
        max_tasks_in_flight_per_actor=pool.calls + 1,
        enable_true_multi_threading=pool.calls > 1,
    )


class _Source(ray.data.Datasource):
    def __init__(self, steps: Pass, work: list[Callable[[], Work | None]], block_rows: int) -> None:
        super().__init__()
        # Ray asks for the function's name when a task is over 1 MiB, as a shard of many files can be.
        self._reads = [update_wrapper(partial(_read, one, steps, block_rows), _read) for one in work]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(read, unknown) for read in self._reads]


def _read(work_of_shard: Callable[[], Work | None], steps: Pass, block_rows: int) -> Iterator[pa.Table]:
    if work := work_of_shard():
        yield from (block.to_arrow() for block in steps.read(work, block_rows))


def _context() -> ray.data.DataContext:
    context = ray.data.DataContext.get_current().copy()
    context.target_max_block_size = 1  # every block is over this, so none waits to be merged with the next
    context.enable_fallback_to_arrow_object_ext_type = False
    context.raise_original_map_exception = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a model can take longer than any limit to download
    # A pool grows when all its calls are taken. Ray's default wants a deeper queue than we let an actor have.
    context.autoscaling_config = replace(context.autoscaling_config, actor_pool_util_upscaling_threshold=1.0)
    return context
