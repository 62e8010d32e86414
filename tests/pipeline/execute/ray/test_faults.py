"""Runs on a real cluster while things die. `python -m benchmarks.soak` does more of the same."""

import re
import signal

import psutil
import pytest

from tests.support.clusters import Cluster, kill_tree, wait_for
from tests.support.echo import executors, manifest, stored
from tests.support.faults import Drill


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as started:
        yield started


@pytest.fixture
def joined(cluster):
    return cluster.environment | {"RAY_ADDRESS": cluster.address}


def test_killing_each_kind_of_actor_loses_and_doubles_nothing(cluster, joined, tmp_path):
    questions = {33: "fault generate once", 101: "hit fetch once", 202: "hit decode once", 303: "hit generate once"}
    drill = Drill(tmp_path, 400, joined, questions=questions)
    with drill.start() as run:
        with drill.crawling():
            run.until(drill.parts)
            cluster.titled("Writer")[0].kill()
        assert run.wait() == 0, run.stderr
    drill.check()
    assert len(list(tmp_path.glob("died-in-*"))) == 3
    assert manifest(drill.output)["notices"] == [
        "An engine died, and a new one took over its rows: CUDA error: an illegal memory access"
    ]


@pytest.mark.long
def test_after_sigterm_a_full_disk_and_a_killed_driver_one_more_run_finishes(cluster, joined, tmp_path):
    drill = Drill(tmp_path, 600, joined)
    with drill.crawling():
        with drill.start() as run:
            run.until(drill.parts)
            with drill.start() as rival:
                assert (rival.wait(), "another run is writing" in rival.stderr) == (2, True)
            run.process.terminate()
            assert (run.wait(), manifest(drill.output)["status"]) == (143, "interrupted")
        wait_for(lambda: not cluster.titled("Writer"))
        with drill.start() as run:
            wait_for(lambda: cluster.titled("Writer"))[0].rlimit(psutil.RLIMIT_FSIZE, (99, 99))  # as a full disk
            assert (run.wait(), "File too large" in run.stderr, "Traceback" in run.stderr) == (1, True, False)
        before = drill.parts()
        with drill.start() as run:
            run.until(lambda: drill.parts() > before)
            run.process.send_signal(signal.SIGKILL)
    assert "waiting" not in drill.finish().lower()
    drill.check()
    assert executors(drill.output) == ["ray"] * 4


@pytest.mark.long
def test_a_row_that_kills_a_local_run_fails_alone_on_ray_in_the_next_run_and_in_the_one_after(joined, tmp_path):
    drill = Drill(tmp_path, 30, questions={21: "kill generate"})
    with drill.start(executor="auto") as run:
        assert run.wait() == -signal.SIGKILL, run.stderr
    drill.environment = joined
    for reason in ("an earlier local run died", "a row crashed its actor in an earlier run"):
        assert f"Executor: ray, since {reason}" in drill.finish(executor="local")
        drill.check()
        errors = stored(drill.output, "errors")
        assert (errors["21"]["stage"], errors["21"]["error"]) == ("generate", "crashed")
    assert executors(drill.output) == ["local", "ray", "ray"]


@pytest.mark.long
def test_an_output_that_the_workers_cannot_reach_is_refused(joined, tmp_path):
    with Drill(tmp_path, 3, joined, output="memory://only-in-the-driver").start() as run:
        assert (run.wait(), "cannot reach output.path" in run.stderr) == (2, True), run.stderr


@pytest.mark.long
def test_a_job_waits_for_gpus_says_so_grows_onto_them_and_outlives_a_node(cluster, joined, tmp_path):
    """It leaves the cluster with a GPU, so it comes last."""
    drill = Drill(tmp_path, 1400, joined)
    with drill.start(
        "resources.gpus_per_engine=0.5",
        "resources.engine_actors=[1,3]",
        "resources.cpu_actors=1",
        "resources.block_rows=8",
        "resources.max_batch=8",
    ) as run:
        run.until(lambda: "waiting for 0.5 free GPU(s)" in run.stderr)
        with drill.crawling():
            first = cluster.add_node(gpus=1)
            run.until(drill.parts)
            cluster.add_node(gpus=1)
            run.until(lambda: len(cluster.titled("EngineActor")) == 3)
            kill_tree(first)
        assert run.wait() == 0, run.stderr
    drill.check()
    nodes = {re.search(r"_of_(\d+)", name)[1] for name in manifest(drill.output)["counts"] if "gpus_0" in name}
    assert len(nodes) == 2
