"""Runs the graph, and hands its finished blocks to the sink."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pipeline.execution.ray.sink import Sink

_POLL_SECONDS = 0.2
_LAST_COMMIT_SECONDS = 60


def drain(dataset: Any, sink: Sink, before_block: Callable[[], None], tick: Callable[[], None]) -> None:
    # Ray's iterator has no time-out, and commits and progress must go on while no block comes.
    arrivals: queue.Queue[Any] = queue.Queue(maxsize=64)
    threading.Thread(target=_iterate, args=(dataset, arrivals), name="blocks", daemon=True).start()

    def take(bundle: Any) -> None:
        for block, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            if metadata.num_rows:
                before_block()
                sink.add(block, metadata.size_bytes)

    try:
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
            sink.poll()
            _forget_blocks(dataset)
            tick()
        while not sink.flush(_POLL_SECONDS):
            tick()
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            for _ in range(arrivals.qsize()):
                if hasattr(bundle := arrivals.get(), "block_refs"):
                    take(bundle)
        with suppress(Exception):
            sink.flush(_LAST_COMMIT_SECONDS)
        with suppress(Exception):
            _stop(dataset)
        raise
    tick()


def _executors(dataset: Any) -> list[Any]:
    """Ray gives no handle on a dataset's executor."""
    threads = [thread for thread in threading.enumerate() if hasattr(thread, "shutdown")]
    return [thread for thread in threads if dataset._uuid in getattr(thread, "_dataset_id", "")]


def _forget_blocks(dataset: Any) -> None:
    """Ray keeps about 10 kB of statistics on every block, in the driver, for a summary that we never ask for."""
    for executor in _executors(dataset):
        for operator in getattr(executor, "_topology", None) or ():
            del getattr(operator, "_output_blocks_stats", [])[1:]


def _stop(dataset: Any) -> None:
    """Or the executor would work on, or start a new Ray once ours has ended."""
    for executor in _executors(dataset):
        executor.shutdown(force=True)


def _iterate(dataset: Any, arrivals: queue.Queue[Any]) -> None:
    try:
        for bundle in dataset.iter_internal_ref_bundles():
            arrivals.put(bundle)
        arrivals.put(None)
    except BaseException as error:
        arrivals.put(error)
