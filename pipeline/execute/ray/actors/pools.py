"""Starts the fetch and CPU actors under names by which the engines find them, and grows the CPU pool."""

import math
import time
from typing import Any

import ray

from pipeline.execute.ray.actors.heartbeats import Beat, Process
from pipeline.execute.ray.actors.starting import ActorConfig
from pipeline.execute.ray.actors.workers import CpuActor, FetchActor
from pipeline.execute.step import Pass

_BUSY_SHARE, _BUSY_SECONDS, _GROWTH = 0.8, 3, 1.5
# By default glibc hands each image's memory back to the system, and the next image faults it in again, page by page.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
_ONE_CORE_OF_IMAGES = KEEP_FREED_MEMORY | {"TOKENIZERS_PARALLELISM": "false"}


class Pools:
    def __init__(self, steps: Pass, config: ActorConfig) -> None:
        self._steps, self._config, plan = steps, config, steps.resources
        self._stored_steps = ray.put(steps)  # held here, since a restart needs them again
        calls = plan.fetched.rows * plan.engine.most + 1
        self._fetchers = [
            self._start(FetchActor, "fetch", number, num_cpus=plan.fetch.cpus, max_concurrency=calls)
            for number in range(plan.fetch.actors)
        ]
        self._cpus: list[Any] = []
        self._busy_since = time.monotonic()
        self.grow_to(plan.cpu.actors)

    def note(self, beats: dict[Process, Beat]) -> None:
        """The pool grows once nearly all of its actors have started, and have had no rest for a while."""
        busy = sum(process.stage == "preprocess" and beat.status.rows > 0 for process, beat in beats.items())
        if busy <= _BUSY_SHARE * len(self._cpus):
            self._busy_since = time.monotonic()
        elif time.monotonic() - self._busy_since > _BUSY_SECONDS:
            self.grow_to(min(math.ceil(_GROWTH * len(self._cpus)), self._steps.resources.cpu.most))

    def grow_to(self, size: int) -> None:
        options = {"num_cpus": self._steps.resources.cpu.cpus, "runtime_env": {"env_vars": _ONE_CORE_OF_IMAGES}}
        self._cpus += [self._start(CpuActor, "preprocess", n, **options) for n in range(len(self._cpus), size)]

    def close(self) -> None:
        for actor in (*self._fetchers, *self._cpus):
            ray.kill(actor)

    def _start(self, kind: type, stage: str, number: int, **options: Any) -> Any:
        options |= {"name": self._config.name(stage, number), "max_restarts": -1, "scheduling_strategy": "SPREAD"}
        return ray.remote(**options)(kind).remote(self._stored_steps, self._config)
