"""Runs on a real cluster of several nodes while things die. `python -m benchmarks.soak` does more of the same."""

import re
import signal
import subprocess

import psutil
import pytest

from tests.support import oracle
from tests.support.chats import PHOTOS, image, turn
from tests.support.clusters import BIN, ROOT, Cluster, kill_tree, wait_for
from tests.support.echo import manifest, stored, write_jsonl
from tests.support.faults import Drill
from tests.support.processes import panscan


@pytest.fixture(scope="module")
def cluster():
    with Cluster(dashboard=True) as started:
        yield started


@pytest.fixture
def joined(cluster):
    return cluster.environment | {"RAY_ADDRESS": cluster.address}


def test_killing_each_kind_of_actor_loses_and_doubles_nothing(cluster, joined, tmp_path):
    questions = {101: "hit fetch once", 202: "hit decode once", 303: "hit generate once"}
    drill = Drill(tmp_path, 400, joined, questions=questions)
    with drill.start() as run:
        with drill.crawling():
            run.until(drill.parts)
            cluster.titled("Writer")[0].kill()
        assert run.wait() == 0, run.stderr
    drill.check()
    assert len(list(tmp_path.glob("died-in-*"))) == 3


@pytest.mark.slow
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
    assert len(list(tmp_path.glob("out/runs/*.json"))) == 4


def test_a_row_that_kills_its_actor_fails_alone(joined, tmp_path):
    drill = Drill(tmp_path, 30, joined, questions={21: "kill generate"})
    drill.finish()
    drill.check()
    errors = stored(drill.output, "errors")
    assert (errors["21"]["stage"], errors["21"]["error"]) == ("generate", "crashed")


@pytest.mark.slow
def test_a_job_waits_for_gpus_says_so_grows_onto_them_and_outlives_a_node(cluster, joined, tmp_path):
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
            second = cluster.add_node(gpus=1)
            run.until(lambda: len(cluster.titled("EngineActor")) == 3)
            kill_tree(first)
        assert run.wait() == 0, run.stderr
    kill_tree(second)
    drill.check()
    # Until the head misses these nodes, the next job would count on their GPUs.
    status = [BIN / "ray", "status", "--address", cluster.address]
    wait_for(lambda: " GPU" not in subprocess.check_output(status, env=cluster.environment, text=True))
    nodes = {re.search(r"_of_(\d+)", name)[1] for name in manifest(drill.output)["counts"] if "gpus_0" in name}
    assert len(nodes) == 2


def test_an_output_that_the_workers_cannot_reach_is_refused(joined, tmp_path):
    with Drill(tmp_path, 3, joined, output="memory://only-in-the-driver").start() as run:
        assert (run.wait(), "cannot reach output.path" in run.stderr) == (2, True), run.stderr


def test_ray_job_submit_runs_a_checkout_and_its_status_follows_the_exit_status(cluster, tmp_path, checkpoint):
    def submit(output):
        job = ["python", "-m", "pipeline", "run", "configs/caption.yaml", f"output.path={output}", "input.limit=2"]
        job += [
            f"model.name={checkpoint('gemma3')}",
            "model.processor={}",
            "generation.max_new_tokens=5",
            "output.token_ids=true",
        ]
        command = [BIN / "ray", "job", "submit", "--address", cluster.url, "--working-dir", ".", "--", *job]
        return subprocess.run(command, cwd=ROOT, env=cluster.environment, capture_output=True, text=True, timeout=200)

    refused = submit("out/captions")
    assert (refused.returncode, "uploaded folder" in refused.stdout) == (1, True), refused.stdout
    done = submit(tmp_path)
    assert (done.returncode, "succeeded" in done.stdout) == (0, True), done.stdout
    chat = [turn("user", image(str(PHOTOS / "astronaut.jpg")), "Describe this photo in one sentence.")]
    expected = oracle.completion(checkpoint("gemma3"), oracle.inputs(checkpoint("gemma3"), chat), 5)
    assert stored(tmp_path)["astronaut.jpg"]["completion_token_ids"] == expected


@pytest.mark.slow
def test_panscan_submit_uploads_code_and_config_alone_and_follows_or_detaches(cluster, tmp_path, checkpoint):
    write_jsonl(tmp_path / "rows.jsonl", [{"question": "q", "image": "gone.png"}])
    settings = ["submit", "--address", cluster.url, "input.path=rows.jsonl", f"model.name={checkpoint('gemma3')}"]
    options = {"cwd": tmp_path, "env": cluster.environment}
    relative = panscan(*settings, "output.path=out", **options)
    assert (relative.returncode, "uploaded folder" in relative.stderr) == (2, True)
    settings.append(f"output.path={tmp_path}/out")
    stranger = panscan(*settings, cwd=tmp_path, env=cluster.environment | {"RAY_AUTH_TOKEN": "wrong"})
    assert (stranger.returncode, "RAY_AUTH_TOKEN" in stranger.stderr, "Traceback" in stranger.stderr) == (
        2,
        True,
        False,
    )

    followed = panscan(*settings, **options)
    assert (followed.returncode, "1 fetch: not_found" in followed.stderr) == (1, True), followed.stderr
    home = cluster.environment["HOME"]
    (upload,) = (
        path.parent
        for path in ROOT.joinpath(home).glob("session_latest/runtime_resources/working_dir_files/*/job.yaml")
    )
    assert {path.name for path in upload.iterdir()} == {"job.yaml", "pipeline", "stages"}

    detached = panscan(*settings, "retry=retryable", "max_failed_fraction=1", "--detach", **options)
    status = [BIN / "ray", "job", "status", "--address", cluster.url, detached.stdout.strip()]
    wait_for(lambda: "succeeded" in subprocess.run(status, capture_output=True, text=True, **options).stdout)
