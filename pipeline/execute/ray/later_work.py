"""Hands read tasks their work. That of a shard which is still being scanned comes from an actor, once it is planned."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.plan.planner import Planner
from pipeline.plan.work import Work

GetWork = Callable[[], Work | None]  # called in a read task


class LaterWork:
    def __init__(self) -> None:
        self._planned, self._work, self._changed = 0, dict[int, Work](), asyncio.Condition()

    async def put(self, planned: int, work: dict[int, Work]) -> None:
        async with self._changed:
            self._planned, self._work = planned, self._work | work
            self._changed.notify_all()

    async def get(self, shard: int) -> Work | None:
        async with self._changed:
            await self._changed.wait_for(lambda: shard < self._planned)
            return self._work.get(shard)


@contextmanager
def work_by_shard(planner: Planner, steps: list[str], known: dict[int, Work]) -> Iterator[list[GetWork]]:
    now: list[GetWork] = [partial(known_work, work) for work in known.values()]
    if planner.plan.is_complete:
        yield now
        return
    beside_the_driver = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(num_cpus=0, scheduling_strategy=beside_the_driver)(LaterWork).remote()
    later = range(len(planner.scan.scanned), len(planner.scan.shards))
    planner.go_on(steps, lambda *wave: ray.get(actor.put.remote(*wave)))
    try:
        yield now + [partial(later_work, actor, shard) for shard in later]
    finally:
        ray.kill(actor)


def known_work(work: Work) -> Work:
    return work


def later_work(actor: Any, shard: int) -> Work | None:
    return ray.get(actor.get.remote(shard))
