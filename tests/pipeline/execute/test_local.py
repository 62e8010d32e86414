"""The local executor, as a guest in its caller's program."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from PIL import Image

from pipeline import run
from pipeline.cli import run as run_command
from pipeline.execute import choosing
from pipeline.execute.local import run_locally
from pipeline.execute.progress import records
from pipeline.execute.progress.counts import RowCounts
from pipeline.run import run_as
from stages.core.errors import UsageError
from stages.engines.base import EngineDiedError
from tests.support.chat_server import PATH, says
from tests.support.clusters import wait_for
from tests.support.command import invoke
from tests.support.jobs.echo import Echo, EchoWorker, manifest, questions, run_echo, stored, write_jsonl
from tests.support.models.chats import PHOTOS
from tests.support.models.harness import make_config


@pytest.fixture
def config(tmp_path, server):
    server.routes[PATH] = says("a photo")
    model = {"engine": "openai", "base_url": f"{server.url}/v1"}
    return make_config("served", PHOTOS, tmp_path, model_=model, prompt={"user": "Hi"}, input={"limit": 2})


def assert_done_locally(output):
    assert [row["response"] for row in stored(output).values()] == ["a photo"] * 2
    assert (manifest(output)["executor"], manifest(output)["status"]) == ("local", "finished")


def test_a_local_run_never_imports_ray(config):
    code = "import sys; from pipeline import Config, run; run(Config.model_validate_json(sys.argv[1]))"
    command = [sys.executable, "-c", f"{code}; print('ray' in sys.modules)", config.model_dump_json()]
    assert subprocess.check_output(command, text=True) == "False\n"
    assert_done_locally(config.output.path)


def test_it_runs_inside_a_running_event_loop_as_in_a_notebook(config):
    async def cell():
        return run(config)

    assert asyncio.run(cell()).done == 2
    assert_done_locally(config.output.path)


def test_an_edited_row_is_done_again_inside_a_running_event_loop(tmp_path):
    async def cell(question):
        return run_echo(tmp_path, write_jsonl(tmp_path / "rows.jsonl", [{"id": "a", "question": question}]))

    for question in ("old", "new"):
        asyncio.run(cell(question))
        assert stored(tmp_path / "out")["a"]["response"] == question


def test_it_runs_outside_the_main_thread(config):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run, config).result().done == 2
    assert_done_locally(config.output.path)


def test_it_leaves_no_thread_and_puts_back_the_signal_handlers_and_pillows_limit(tmp_path, checkpoint, monkeypatch):
    def state():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), Image.MAX_IMAGE_PIXELS

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**8)
    config = make_config(
        checkpoint("gemma3"), PHOTOS, tmp_path, prompt={"user": "Hi"}, generation={"max_new_tokens": 2}
    )
    before, threads = state(), set(threading.enumerate())
    assert (run(config).done, manifest(tmp_path)["executor"], state()) == (6, "local", before)
    names = {thread.name.partition("_")[0] for thread in set(threading.enumerate()) - threads}
    assert not names & {"engine", "event-loop", "cpu-stages", "progress", "lease"}


def test_a_gpu_that_the_machine_lacks_is_refused(tmp_path):
    with pytest.raises(UsageError, match="gpus_per_engine is 1, and this machine has 0 GPU"):
        run_echo(tmp_path, PHOTOS, prompt={"user": "Hi"}, resources={"gpus_per_engine": 1})


class Faulting(Echo):
    """The last of nine rows faults once the run has counted the rest. As with a real GPU, closing then fails too."""

    def __init__(self, tally):
        self._tally = tally

    async def __call__(self, record):
        if record.id == "8":
            await asyncio.to_thread(wait_for, lambda: self._tally.done == 8)
            raise EngineDiedError from RuntimeError("CUDA error: device-side assert triggered\nand advice")
        await super().__call__(record)

    def close(self):
        raise RuntimeError("cannot free the memory")


def test_a_dead_engine_ends_the_run_with_its_cause_and_its_rows_kept_and_sends_the_next_to_ray(tmp_path, monkeypatch):
    tally, out = RowCounts(), tmp_path / "out"
    monkeypatch.setattr(records, "RowCounts", lambda: tally)
    monkeypatch.setattr(EchoWorker, "engine", lambda *_: Faulting(tally))
    monkeypatch.setattr(run_command, "run_job", partial(run_as, EchoWorker))
    (tmp_path / "config.json").write_text("{}")
    command = ["run", f"input.path={questions(tmp_path, 9)}", f"model.name={tmp_path}", f"output.path={out}"]
    died = invoke(*command)
    assert (died.returncode, "Traceback" in died.stderr) == (1, False)
    last = died.stderr.splitlines()[-1]
    assert last.startswith("panscan: the run failed: the engine died: CUDA error: device-side assert triggered (")
    assert last.endswith("running it again does the rest.")
    assert (len(stored(out)), stored(out, "errors"), manifest(out)["status"]) == (8, {}, "failed")

    monkeypatch.undo()
    monkeypatch.setattr(run_command, "run_job", partial(run_as, EchoWorker))
    monkeypatch.setitem(choosing._EXECUTORS, "ray", run_locally)
    again = invoke(*command)
    assert "Executor: ray, since an earlier run's engine died" in again.stderr
    assert (again.returncode, "9 of 9 row(s) done (8 of them before)" in again.stderr) == (0, True)
