"""The local executor: the same stages in the caller's process, with no Ray and no restarts.

Fetching and the engine run on an event loop in one thread, and reading and the CPU stages in another, since PDFium
allows only one. The caller's thread loads the model, so that Ctrl-C can stop a download, and then commits the rows.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from pipeline.errors import best_effort
from pipeline.execution.chain import by_step, close_stages
from pipeline.execution.commits import PartBuffer, write_parts
from pipeline.execution.context import Execution, counted
from pipeline.execution.job import Job
from pipeline.monitoring.watchdog import HungError, Watchdog, progress_of
from pipeline.planning.resources import Node, ResourceOptions, ResourcePlan, plan_local
from stages.core.apply import apply, apply_concurrently
from stages.core.meter import Meter
from stages.core.record import Record
from stages.io.event_loop import BackgroundLoop

_POLL_SECONDS = 0.2
_GROUPED_ROWS = 8  # rows that share an image are read together, as for a block of this size


def plan_here(job: Job, resources: ResourceOptions, meter: Meter) -> ResourcePlan:
    return plan_local(resources, Node(_cpus(), job.count_gpus(meter) if resources.gpus_per_engine != 0 else 0))


def run_locally(execution: Execution) -> ResourcePlan:
    job, run, meter = execution.job, execution.run, execution.meter
    plan = plan_here(job, execution.options.resources, meter)
    execution.start(plan)
    run.save("running")  # if this process dies, the next run finds this record and uses Ray
    to_close: list[Any] = [fetch := job.fetch(meter)]
    cpu_stages = cache(lambda: job.cpu_stages(meter))

    @cache
    def engine() -> Any:
        to_close.append(job.engine(plan, meter))
        return to_close[-1]

    def prepare(record: Record) -> None:
        apply(cpu_stages(), record, meter)
        if not record.failure:
            engine()

    async def process(record: Record) -> Record:
        await apply_concurrently(fetch, [record])
        if not record.failure:
            await asyncio.wrap_future(cpu.submit(prepare, record))
        if not record.failure:
            meter.status.rows += 1
            await apply_concurrently(engine(), [record])
            meter.status.rows, meter.status.progress = meter.status.rows - 1, meter.status.progress + 1
        return record

    def read() -> Iterator[Record]:
        for block in (block for work in execution.work for block in job.read(work, _GROUPED_ROWS)):
            meter.spend("read", block.readings.seconds["read"])
            yield from block.records

    def close(_kind: type | None, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, HungError):  # it would wait for the thread that hangs
            return
        # After a CUDA fault, freeing the GPU's memory fails too, and that must not hide the fault.
        with best_effort("close the engine", RuntimeError) if error else nullcontext():
            loop.run(close_stages(to_close))

    with ExitStack() as stack:
        stack.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # decoding lifts Pillow's limit
        loop = stack.enter_context(BackgroundLoop())
        stack.push(close)
        stack.callback(loop.cancel_all)
        cpu = ThreadPoolExecutor(1, "cpu-stages")
        stack.push(lambda _, error, __: cpu.shutdown(not isinstance(error, HungError), cancel_futures=True))
        if execution.eager:
            cpu_stages(), engine()
        run.signals.defer()
        records = read()

        def start(count: int) -> Future[list[Future[Record]]]:
            return cpu.submit(lambda: [loop.submit(process(record)) for record in islice(records, count)])

        _commit_as_rows_finish(execution, start, plan.engine.calls)
    return plan


def _commit_as_rows_finish(execution: Execution, start: Callable[[int], Future[Any]], most_rows: int) -> None:
    """`start(n)` reads up to n more rows in the background, and gives a future for each."""
    buffer = PartBuffer[Record](execution.run.manifest.run_id, block_rows=1)
    running: set[Future[Any]] = {reading := start(most_rows)}
    more, status, watchdog = True, execution.meter.status, Watchdog(execution.options.resources.hang_minutes)

    def take(rows: list[Future[Record]]) -> None:
        for record in (records := [row.result() for row in rows]):
            execution.begin()
            buffer.add(record, sum(_size(own) for (own,) in by_step([record]).values()))
        execution.count(counted(records, execution.meter.take()))

    def commit() -> None:
        if buffer.blocks:
            execution.meter.spend("write", write_parts(execution.targets, *buffer.take()))

    try:
        while running:
            done = wait(running, _POLL_SECONDS, FIRST_COMPLETED).done
            for future in done:
                future.result()  # any error but a row's own stops the job
            running -= done
            take([row for row in done if row is not reading])
            if reading in done:
                running.update(reading.result())
                more = bool(reading.result())
            if more and reading not in running and (room := most_rows + status.stragglers - len(running)) > 0:
                running.add(reading := start(room))
            if buffer.due:
                commit()
            execution.tick(buffer.parts)
            must_progress = status.row or (status.rows and not status.phase and not execution.is_served)
            if watchdog.stalled({"": progress_of(status) if must_progress else time.monotonic()}):
                raise HungError(watchdog.describe("it", status))
    except BaseException:
        with best_effort("commit the finished rows"):
            take([row for row in running if row is not reading and row.done() and not row.exception()])
            commit()
        raise
    commit()
    take([])  # the last write's seconds


def _size(record: Record) -> int:
    return len(record.input) + sum(len(picture.data or b"") for picture in record.images)


def _cpus() -> int:
    """Those that this process may use, which in a container can be far fewer than the machine has."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, max(1, quota // period))
    return cpus
