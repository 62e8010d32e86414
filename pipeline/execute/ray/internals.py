"""Every private name of Ray's that we use, and every patch of it. A test fails when one moves.

Ray is imported inside each function, since `cluster` must set its environment first.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def keep_to_loopback() -> None:
    """For a program that imported Ray before we set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


def disable_failure_signal_handler() -> None:
    """Ray's native handler takes SIGTERM for a crash, and sets an alarm that aborts the driver 3 s later."""
    from ray._private import ray_constants

    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True


def count_cpus() -> int:
    from ray._private.utils import get_num_cpus

    return get_num_cpus()


@contextmanager
def without_spare_daemons() -> Iterator[None]:
    """A dashboard that serves nothing, an autoscaler for one machine, and a poller of logs that we do not show.

    Each takes about a second to start, and then a share of the cores that a CPU engine needs.
    """
    from ray._private.node import Node

    starts = {name: getattr(Node, name) for name in ("start_api_server", "start_monitor", "start_log_monitor")}
    for name in starts:
        setattr(Node, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for name, start in starts.items():
            setattr(Node, name, start)


def job_config_importing_from(folder: str) -> Any:
    """Puts the folder first on the workers' path, ahead of the current one."""
    from ray.job_config import JobConfig

    class FolderFirst(JobConfig):
        def _serialize(self) -> Any:
            self._py_driver_sys_path.append(folder)
            return super()._serialize()

    return FolderFirst()


def executors_of(dataset: Any) -> list[Any]:
    """Ray gives no handle on a dataset's executor, which is a thread."""
    threads = [thread for thread in threading.enumerate() if hasattr(thread, "shutdown")]
    return [thread for thread in threads if dataset._uuid in getattr(thread, "_dataset_id", "")]


def drop_block_statistics(dataset: Any) -> None:
    """Ray keeps about 10 kB on every block, in the driver, for a summary that we never ask for."""
    for executor in executors_of(dataset):
        for operator in getattr(executor, "_topology", None) or ():
            del getattr(operator, "_output_blocks_stats", [])[1:]


def bound_queues(context: Any, most_blocks: int) -> None:
    """Ray bounds a queue by its bytes alone. Small blocks would pile up by the million, at 12 kB each in the driver."""
    from ray.data._internal.execution import backpressure_policy as policies

    class FewBlocksQueued(policies.BackpressurePolicy):
        def can_add_input(self, op: Any) -> bool:
            return self._topology[op].total_enqueued_output_blocks() < most_blocks

        def max_task_output_bytes_to_read(self, op: Any) -> int | None:
            return None if self.can_add_input(op) else 0

    enabled = [*policies.ENABLED_BACKPRESSURE_POLICIES, FewBlocksQueued]
    context.set_config(policies.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, enabled)


def stop_dataset(dataset: Any) -> None:
    """Without this the executor would keep working, or start a new Ray once ours has ended."""
    for executor in executors_of(dataset):
        executor.shutdown(force=True)


def kv_get(key: bytes) -> bytes | None:
    """From the cluster's key-value store, which outlives any actor."""
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_get(key)


def kv_put(key: bytes, value: bytes) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value)


def kv_setdefault(key: bytes, value: bytes) -> bytes:
    from ray.experimental import internal_kv

    was_there = internal_kv._internal_kv_put(key, value, overwrite=False)
    return internal_kv._internal_kv_get(key) if was_there else value


def kv_delete(key: bytes, as_prefix: bool = False) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_del(key, del_by_prefix=as_prefix)
