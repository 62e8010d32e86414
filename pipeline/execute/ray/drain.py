"""Runs the graph, and hands its finished blocks to the sink."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from pipeline.errors import best_effort
from pipeline.execute.ray import internals
from pipeline.execute.ray.sink import Sink

_POLL_SECONDS = 0.2
LAST_COMMIT_SECONDS = 60


def drain(dataset: Any, sink: Sink, tick: Callable[[], None], on_failure: Callable[[], None] = lambda: None) -> None:
    # Ray's iterator has no time-out, and commits and progress must go on while no block comes.
    arrivals: queue.Queue[Any] = queue.Queue(maxsize=64)
    threading.Thread(target=_iterate, args=(dataset, arrivals), name="blocks", daemon=True).start()

    def take(bundle: Any) -> None:
        for block, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            if metadata.num_rows:
                sink.add(block, metadata.size_bytes)

    try:
        next_poll = 0.0
        while True:
            if sink.full:
                time.sleep(_POLL_SECONDS)
            else:
                with suppress(queue.Empty):
                    if (bundle := arrivals.get(timeout=_POLL_SECONDS)) is None:
                        break
                    if isinstance(bundle, BaseException):
                        raise bundle
                    take(bundle)
            if time.monotonic() >= next_poll:  # and not for each block, which would cost the driver's CPU time
                next_poll = time.monotonic() + _POLL_SECONDS / 2
                sink.poll()
                internals.drop_block_statistics(dataset)
                tick()
        while not sink.flush(_POLL_SECONDS):
            tick()
    except BaseException:
        on_failure()
        with best_effort("take the last finished rows", RayError):
            for _ in range(arrivals.qsize()):
                if hasattr(bundle := arrivals.get(), "block_refs"):
                    take(bundle)
        with best_effort("commit the finished rows", RayError):
            sink.flush(LAST_COMMIT_SECONDS)
        with best_effort("stop Ray Data", RayError):
            internals.stop_dataset(dataset)
        raise
    tick()


def _iterate(dataset: Any, arrivals: queue.Queue[Any]) -> None:
    try:
        for bundle in dataset.iter_internal_ref_bundles():
            arrivals.put(bundle)
        arrivals.put(None)
    except BaseException as error:
        arrivals.put(error)
