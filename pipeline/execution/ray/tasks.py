"""A `map` whose calls are Ray tasks, for planning, compacting and auditing a large job."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from pipeline.errors import RunFailedError
from pipeline.execution.ray import cluster
from pipeline.execution.signals import Signals
from pipeline.planning.planner import Map
from pipeline.sources.row import Shard
from pipeline.store.output import Output
from pipeline.terminal import chatter_to, say
from stages.core.errors import UsageError, first_line
from stages.io.address import redact, scheme_of

_RETRIES = 20
_POLL_SECONDS = 0.2


def start_tasks(stack: ExitStack, output: Output, log: Path, signals: Signals, first: Shard) -> Map:
    """Joins or starts the cluster, which then lasts as long as the stack."""
    say("Planning on Ray, since the input is large.")
    with chatter_to(log):
        if stack.enter_context(cluster.connected()):
            from pipeline.execution.ray import nodes

            address = first.files[0].address
            nodes.check_reach(output, [address] if scheme_of(address) == "file" else [])
    signals.resume()  # Ray has installed handlers of its own
    stack.callback((tasks := _Tasks()).stop)
    return tasks


class _Tasks:
    def __init__(self) -> None:
        import ray

        # They ask for no CPU, since a job's actors may hold them all. `__call__` bounds how many run.
        self._remote = ray.remote(num_cpus=0, max_retries=_RETRIES, scheduling_strategy="SPREAD")(plan)
        self._stopped = threading.Event()
        self._using_ray = threading.Lock()
        self._owner = threading.current_thread()

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        import ray

        # Ray prints its news of retried tasks, and standard output is for results.
        with (
            self._using_ray,
            redirect_stdout(sys.stderr) if threading.current_thread() is self._owner else nullcontext(),
        ):
            try:
                return iter(self._results(function, items) if items else [])
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None) or error, UsageError | RunFailedError):
                    raise cause from None
                raise RunFailedError(f"a planning task failed: {redact(first_line(cause))}") from error

    def stop(self) -> None:
        """A thread that used Ray after its end would start another."""
        self._stopped.set()
        with self._using_ray:
            pass

    def _results(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        import ray

        self._check()
        cpus = int(ray.cluster_resources().get("CPU", 1))
        most = max(1, cpus if threading.current_thread() is self._owner else cpus // 2)  # or a job is running
        shared, results, waiting = ray.put(function), [None] * len(items), list(enumerate(items))[::-1]
        running: dict[Any, int] = {}
        try:
            while waiting or running:
                self._check()
                while waiting and len(running) < most:
                    number, item = waiting.pop()
                    running[self._remote.remote(shared, item)] = number
                for done in ray.wait(list(running), timeout=_POLL_SECONDS)[0]:
                    results[running.pop(done)] = ray.get(done)
        finally:
            for task in running:
                with suppress(ray.exceptions.RayError):
                    ray.cancel(task, force=True)
        return results

    def _check(self) -> None:
        if self._stopped.is_set():
            raise RunFailedError("the run has ended")


def plan(function: Callable[[Any], Any], item: Any) -> Any:
    """Ray shows this name as the process's title."""
    return function(item)
