"""Connects to the cluster that the job was sent to, or starts an embedded one that stays on loopback."""

import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path

import psutil

from pipeline.execute.ray import internals
from stages.core.errors import UsageError, first_line
from stages.core.units import GIB

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",  # or one last report says that they are off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` the current folder is uploaded
}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # or Ray looks up the routable address, and listens on it
# Background work for a dashboard that is not there, and spare workers, would take cores from a CPU engine.
_FRUGAL = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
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
            internals.disable_failure_signal_handler()
            stack.enter_context(_embedded() if embedded else _attached(address))
        yield not embedded


@contextmanager
def _attached(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, log_to_driver=False)
    except Exception as error:  # Ray raises several exception types for this
        raise UsageError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {first_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _embedded() -> Iterator[None]:
    import ray

    internals.keep_to_loopback()
    # Ray Data needs it next, and meanwhile this thread only waits for Ray's daemons.
    threading.Thread(target=import_module, args=("pandas",), name="import").start()
    real_home = str(Path.home())
    home = tempfile.mkdtemp(prefix="panscan-")
    # Finding this file, Ray's daemons do not ask the cloud's metadata service where they are.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    others = set(psutil.Process().children())
    cpus = internals.count_cpus()
    store = min(0.25 * psutil.virtual_memory().available, max(1.5, cpus / 2) * GIB)
    daemons: set[psutil.Process] = set()
    try:
        with _environment({"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}):
            try:
                with _environment({"HOME": home}), internals.without_spare_daemons():
                    ray.init(
                        address="local",
                        num_cpus=max(2, cpus),  # one is kept for reading
                        include_dashboard=False,
                        log_to_driver=False,
                        object_store_memory=int(store),
                        runtime_env={"env_vars": {"HOME": real_home}},
                        # Or a user's own pipeline.py in the current folder would hide ours.
                        job_config=internals.job_config_importing_from(str(Path(__file__).parents[3])),
                    )
            finally:
                daemons = set(psutil.Process().children()) - others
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
