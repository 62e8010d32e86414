"""Connects to the cluster that the job was sent to, or starts an embedded one that keeps to itself."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from stages.core.cache import GIB
from stages.core.errors import UsageError, first_line

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",  # or one last report says that they are off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` the current folder is uploaded
}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # or Ray looks up the routable address, and listens on it
# Upkeep for a dashboard that is not there, and spare workers, would take cores from a CPU engine.
_FRUGAL = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_task_events_report_interval_ms": "0",
}
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray keeps the first that it reads


@contextmanager
def connected() -> Iterator[bool]:
    """Yields whether the cluster is one that was there before, and so may have other machines, or get them."""
    address = os.environ.get("RAY_ADDRESS", "")
    embedded = address in ("", "local")
    with ExitStack() as stack:
        stack.enter_context(_environment(_QUIET | (_LOOPBACK | _FRUGAL if embedded else {})))
        import ray

        if not ray.is_initialized():
            # Ray's native handler takes SIGTERM for a crash, and sets an alarm that aborts the driver 3 s later.
            ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
            stack.enter_context(_embedded() if embedded else _attached(address))
        yield not embedded


@contextmanager
def _attached(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, log_to_driver=False)
    except Exception as error:  # Ray has several kinds for this
        raise UsageError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {first_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _embedded() -> Iterator[None]:
    import ray
    from ray._private import ray_constants
    from ray._private.utils import get_num_cpus

    ray_constants.ENABLE_RAY_CLUSTER = False  # for a program that imported Ray before we set the variable
    real_home = str(Path.home())
    home = tempfile.mkdtemp(prefix="panscan-")
    # Finding this file, Ray's daemons do not ask the cloud's metadata service where they are.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    others = set(psutil.Process().children())
    cpus = get_num_cpus()
    store = min(0.25 * psutil.virtual_memory().available, max(1.5, cpus / 2) * GIB)
    daemons: set[psutil.Process] = set()
    try:
        with _environment({"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}):
            try:
                with _environment({"HOME": home}):
                    ray.init(
                        address="local",
                        num_cpus=max(2, cpus),  # one is kept for reading
                        include_dashboard=False,
                        log_to_driver=False,
                        object_store_memory=int(store),
                        runtime_env={"env_vars": {"HOME": real_home}},
                        job_config=_our_code_first(),
                    )
            finally:
                daemons = set(psutil.Process().children()) - others
            # It polls every log file to send us lines that we do not show, on cores that a CPU engine needs.
            if node := ray._private.worker._global_node:
                node.kill_log_monitor(check_alive=False)
            yield
    finally:
        started = set(daemons)
        for daemon in daemons:
            with suppress(psutil.NoSuchProcess):
                started.update(daemon.children(recursive=True))
        ray.shutdown()
        for process in started:  # Ray leaves its agents and workers to notice by themselves
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _wait_until_ended(started)
        shutil.rmtree(home, ignore_errors=True)


def _wait_until_ended(processes: set[psutil.Process]) -> None:
    for _ in range(100):
        running = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # an orphan stays a zombie where nothing reaps it
                running += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        if not psutil.wait_procs(running, timeout=0.05)[1]:
            return


def _our_code_first() -> Any:
    """Ray puts the current folder first on the workers' path, where a user's own pipeline.py would hide ours."""
    from ray.job_config import JobConfig

    class OurCodeFirst(JobConfig):
        def _serialize(self) -> Any:
            self._py_driver_sys_path.append(str(Path(__file__).parents[3]))
            return super()._serialize()

    return OurCodeFirst()


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
