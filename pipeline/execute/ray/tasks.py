"""A `map` whose calls are Ray tasks, for scanning, comparing and rewriting the rows of a large job."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.errors import RunFailedError
from pipeline.execute.ray import cluster
from pipeline.execute.signals import Signals
from pipeline.inputs.row import Shard
from pipeline.store.files import Output
from pipeline.store.parts import Map
from pipeline.terminal import chatter_to, say
from stages.core.errors import UsageError, first_line
from stages.io.address import redact, scheme_of

_RETRIES = 20
_POLL_SECONDS = 0.2


class Tasks:
    def __init__(self, stack: ExitStack, output: Output, log: Path, signals: Signals) -> None:
        self._stack, self._output, self._log, self._signals = stack, output, log, signals
        self._stopped = threading.Event()
        self._owner = threading.current_thread()

    def start(self, first: Shard) -> Map:
        """Joins or starts the cluster, which then lasts as long as the stack."""
        say("Planning on Ray, since the input is large.")
        with chatter_to(self._log):
            if self._stack.enter_context(cluster.connected()):
                from pipeline.execute.ray import nodes

                address = first.files[0].address
                nodes.check_reach(self._output, [address] if scheme_of(address) == "file" else [])
        self._signals.resume()  # Ray has installed handlers of its own
        return self._map

    def stop(self) -> None:
        self._stopped.set()

    def _map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """It holds few items and results at a time."""
        import ray

        # They ask for no CPU, since a job's actors may hold them all. The window bounds how many run.
        remote = ray.remote(num_cpus=0, max_retries=_RETRIES, scheduling_strategy="SPREAD")(plan)
        is_alone, cpus = threading.current_thread() is self._owner, int(ray.cluster_resources().get("CPU", 1))
        shared, window = ray.put(function), deque[Any]()
        tasks = (remote.remote(shared, item) for item in items)
        try:
            while window := window + deque(islice(tasks, max(1, cpus if is_alone else cpus // 2) - len(window))):
                # Ray prints its news of retried tasks, and standard output is for results.
                with redirect_stdout(sys.stderr) if is_alone else nullcontext():
                    while not self._stopped.is_set() and not ray.wait([window[0]], timeout=_POLL_SECONDS)[0]:
                        pass
                if self._stopped.is_set():
                    raise RunFailedError("the run has ended")
                yield ray.get(window.popleft())
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None) or error, UsageError | RunFailedError):
                raise cause from None
            raise RunFailedError(f"a planning task failed: {redact(first_line(cause))}") from error
        finally:
            for task in window:
                with suppress(ray.exceptions.RayError):
                    ray.cancel(task, force=True)


def plan(function: Callable[[Any], Any], item: Any) -> Any:
    """Ray shows this name as the process's title."""
    return function(item)
