"""Which executor a run picks, and why."""

import pytest

from pipeline.config.loading import load_config
from pipeline.config.stored import resolved
from pipeline.errors import RunFailedError
from pipeline.execute import choosing
from pipeline.run import run_as
from pipeline.store.files import Output
from pipeline.store.manifest import Manifest, record_of
from stages.core.errors import UsageError
from stages.engines.checkpoint import Checkpoint
from tests.support.jobs.echo import EchoWorker, echo_config, write_jsonl

SMALL = "local, since this is a small job on one machine."
ONLY_RAY = ", and only Ray can isolate a row that crashes its process."
DIED, CRASHED = "ray, since an earlier local run died", "ray, since a row crashed its actor in an earlier run"


@pytest.fixture
def picked(tmp_path, monkeypatch, capsys):
    """Starts a run, stops it as it enters an executor, and returns what it said of its choice."""
    for name in ("local", "ray"):

        def entered(_, name=name):
            raise RunFailedError(name)

        monkeypatch.setitem(choosing._EXECUTORS, name, entered)

    def start(rows=1, gpus=0, executor="auto", **sections):
        class WithGpus(EchoWorker):
            def count_gpus(self, meter):
                return gpus

        path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q"}] * rows)
        with pytest.raises(RunFailedError) as stopped:
            run_as(WithGpus, echo_config(tmp_path, path, executor, **sections))
        (said,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("Executor: "))
        assert said.startswith(f"Executor: {stopped.value}, ")
        return said.removeprefix("Executor: ")

    return start


@pytest.mark.parametrize(
    ("job", "choice"),
    [
        ({}, SMALL),
        ({"rows": 1000}, SMALL),
        ({"rows": 1001}, "ray, since there are over 1,000 rows to do."),
        ({"rows": 1001, "input": {"limit": 5}}, SMALL),
        ({"gpus": 1}, SMALL),
        ({"gpus": 1, "resources": {"gpus_per_engine": 1}}, SMALL),
        ({"gpus": 2}, "ray, since this machine has 2 GPUs."),
        ({"gpus": 2, "resources": {"gpus_per_engine": 0}}, SMALL),
        ({"gpus": 1, "resources": {"gpus_per_engine": 0.5}}, "ray, since resources.gpus_per_engine is 0.5."),
        ({"resources": {"gpus_per_engine": 2}}, "ray, since resources.gpus_per_engine is 2."),
        ({"resources": {"fetch_actors": 1}}, "ray, since resources.fetch_actors is set."),
        ({"resources": {"cpu_actors": [1, 2]}}, "ray, since resources.cpu_actors is set."),
        ({"resources": {"engine_actors": 1}}, "ray, since resources.engine_actors is set."),
        ({"model_": {"engine": "vllm"}}, "ray, since the vllm engine starts processes of its own."),
        ({"gpus": 2, "model_": {"engine": "openai", "base_url": "http://127.0.0.1:1/v1"}}, SMALL),
        ({"executor": "ray"}, "ray, since resources.executor says so."),
        ({"executor": "local", "rows": 1001, "gpus": 2}, "local, since resources.executor says so."),
    ],
)
def test_a_run_says_which_executor_it_picked_and_why(picked, job, choice):
    assert picked(**job) == choice


def test_a_clusters_address_means_ray_unless_the_key_says_local(picked, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    assert picked() == "ray, since RAY_ADDRESS is set."
    assert picked(executor="local") == "local, since resources.executor says so."


@pytest.mark.ray
def test_a_program_that_has_started_ray_gets_ray(picked):
    assert picked() == "ray, since this program has started Ray."


@pytest.mark.parametrize(
    ("earlier", "reason"),
    [
        (["local running"], DIED),
        (["local finished", "local running"], DIED),
        (["local running", "ray interrupted", "ray running"], DIED),
        (["local running", "ray finished crashed"], CRASHED),
        (["ray finished crashed", "ray failed"], CRASHED),
        (["local running", "ray finished"], None),
        (["ray finished crashed", "ray finished not_found"], None),
        (["ray running"], None),
        (["local interrupted", "local failed"], None),
    ],
)
def test_a_crash_means_ray_even_against_the_key_until_a_run_finishes_without_one(picked, tmp_path, earlier, reason):
    for day, (executor, status, *errors) in enumerate(map(str.split, earlier), 1):
        record = Manifest.start(f"2025010{day}T000000-000000", resolved(echo_config(tmp_path, "x")), Checkpoint("m"))
        record.executor, record.status, record.errors = executor, status, {f"generate: {kind}": 1 for kind in errors}
        Output(str(tmp_path / "out")).write(record_of(record.run_id), record.content)
    assert picked() == (reason + ONLY_RAY if reason else SMALL)
    assert picked(executor="local") == (reason + ONLY_RAY if reason else "local, since resources.executor says so.")


def test_a_crash_in_the_same_second_as_a_finished_run_is_not_missed(picked, tmp_path):
    for suffix, status in (("ffffff", "finished"), ("000000", "running")):
        record = Manifest.start(f"20250101T000000-{suffix}", resolved(echo_config(tmp_path, "x")), Checkpoint("m"))
        record.executor, record.status = "local", status
        Output(str(tmp_path / "out")).write(record_of(record.run_id), record.content)
    assert picked().startswith("ray, since an earlier local run died")


@pytest.mark.parametrize("key", ["resources.fetch_actors", "resources.cpu_actors", "resources.engine_actors"])
def test_local_with_a_pool_size_is_refused(key):
    with pytest.raises(UsageError, match=f"executor is local, .* does not support {key}"):
        load_config(["input.path=in", "model.name=m", "output.path=out", "resources.executor=local", f"{key}=2"])
