"""Each private name of Ray's that we use is still there, and still has its effect."""

import ctypes
import gc
import os
import signal
import sys
from itertools import count, islice
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
import ray.data
from ray._private import ray_constants, services, worker

from pipeline.execute.ray import graph, internals
from pipeline.execute.ray.sink import Sink
from tests.support.clusters import wait_for
from tests.support.jobs.echo import run_echo, write_jsonl
from tests.support.paths import ROOT


@pytest.mark.ray
def test_the_driver_keeps_no_statistics_on_each_block_and_few_blocks_are_queued(tmp_path, monkeypatch):
    queued, drop = [], internals.drop_block_statistics

    def look(dataset):
        states = (state for one in internals.executors_of(dataset) for state in (one._topology or {}).values())
        queued.extend(state.total_enqueued_output_blocks() for state in states)
        drop(dataset)

    monkeypatch.setattr(internals, "drop_block_statistics", look)
    monkeypatch.setattr(graph, "QUEUED_BLOCKS", 4)
    before, counts, flush = block_statistics(), [], Sink.flush
    monkeypatch.setattr(Sink, "flush", lambda *given: counts.append(counts or block_statistics()) or flush(*given))
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": f"q{n}"} for n in range(100)])
    assert run_echo(tmp_path, path, executor="ray", resources={"block_rows": 1, "max_batch": 2}).done == 100
    assert 0 < max(queued) < 30
    assert counts[0] - before < 100  # Ray would have 400


def block_statistics():
    gc.collect()
    return sum(type(item).__name__ == "BlockStats" for item in gc.get_objects())


@pytest.mark.ray
def test_a_running_datasets_executor_is_found_relieved_of_its_statistics_and_stopped():
    def endless(_):
        for _ in count():
            yield pa.table({"n": [1]})

    before = block_statistics()
    with ray.data.DataContext.current(graph._context()):
        dataset, idle = ray.data.range(1).map_batches(endless, batch_format="pyarrow"), ray.data.range(1)
    bundles = dataset.iter_internal_ref_bundles()
    assert len(list(islice(bundles, 100))) == 100
    try:
        (executor,) = internals.executors_of(dataset)
        assert internals.executors_of(idle) == []
        kept = block_statistics()
        internals.drop_block_statistics(dataset)
        assert kept - before >= 100
        assert all(len(operator._output_blocks_stats) < 90 for operator in list(executor._topology)[1:])
    finally:
        internals.stop_dataset(dataset)
    wait_for(lambda: not executor.is_alive())


def test_ray_takes_the_loopback_address_once_it_is_told_to(monkeypatch):
    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "routable")  # so nothing is sent
    assert services.get_node_ip_address() == "routable"
    internals.keep_to_loopback()
    assert services.get_node_ip_address() == "127.0.0.1"


def test_cpus_are_counted():
    assert internals.count_cpus() in range(1, os.cpu_count() + 1)


@pytest.mark.ray
def test_the_spare_daemons_are_not_started():
    daemons = " ".join(
        word for child in psutil.Process().children() if child.status() != "zombie" for word in child.cmdline()
    )
    assert Path(services.__file__).with_name("log_monitor.py").exists()
    assert ("gcs_server" in daemons, "monitor.py" in daemons, "dashboard.py" in daemons) == (True, False, False)


@pytest.mark.ray
def test_workers_import_from_our_folder_ahead_of_the_current_one(ray_folder):
    path = ray.get(ray.remote(num_cpus=0)(lambda: sys.path).remote())
    assert path.index(str(ROOT)) < path.index(str(ray_folder))


@pytest.mark.ray
def test_the_key_value_store_is_shared_with_the_workers():
    for value in (b"1", b"2"):
        internals.kv_put(b"test/key", value)
    assert ray.get(ray.remote(num_cpus=0)(lambda: internals.kv_get(b"test/key")).remote()) == b"2"
    internals.kv_delete(b"test/key")
    assert internals.kv_get(b"test/key") is None


@pytest.mark.ray
def test_rays_native_handler_of_failure_signals_is_not_installed():
    """It takes SIGTRAP along with SIGTERM, and nothing else here touches SIGTRAP."""
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    assert handler_of(signal.SIGTRAP) is None
