"""SIGTERM and Ctrl-C. Run as a module, this file is the command, with a slow store."""

import os
import signal
import sys
import time
from functools import partial

import pytest

from pipeline.cli import app
from pipeline.cli import run as run_command
from pipeline.execute import writing
from pipeline.execute.progress import progress
from pipeline.run import run_as
from tests.support.chat_server import PATH, says
from tests.support.command import invoke
from tests.support.jobs.echo import EchoWorker, executors, manifest, stored, write_jsonl
from tests.support.models.chats import encoded, picture
from tests.support.paths import ROOT
from tests.support.processes import PANSCAN, Watched


@pytest.fixture
def rows(tmp_path, server):
    """Sixteen rows that end at once, and one that never does."""
    server.routes["/slow.png"] = lambda handler: handler.rfile.read(1)
    rows = [{"question": f"q{n}"} for n in range(16)] + [{"question": "q", "image": f"{server.url}/slow.png"}]
    return write_jsonl(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=pytest.mark.long)])
def test_sigterm_commits_the_finished_rows_however_slowly_and_often_it_comes(tmp_path, rows, executor):
    (tmp_path / "config.json").write_text("{}")
    settings = [f"input.path={rows}", f"model.name={tmp_path}", f"output.path={(out := tmp_path / 'out')}"]
    settings += ["resources.block_rows=4", "fetch.timeout=300", f"resources.executor={executor}"]
    with Watched([sys.executable, "-m", __name__, "run", *settings], cwd=ROOT) as run:
        run.until(lambda: "16/17 rows" in run.stderr)
        assert stored(out) == {}
        run.until(lambda: run.process.poll() is not None or run.process.send_signal(signal.SIGTERM))
        assert (run.process.returncode, len(stored(out))) == (143, 16), run.stderr
    hidden = [path.name for path in out.glob(".*")]
    assert (manifest(out)["status"], manifest(out)["executor"], hidden) == ("interrupted", executor, [".index"])


@pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=pytest.mark.long)])
def test_ctrl_c_keeps_the_finished_rows_and_the_run_keeps_to_itself(tmp_path, rows, server, executor):
    home, out = tmp_path / "home", tmp_path / "out"
    home.mkdir()
    (tmp_path / "pipeline.py").write_text("raise SystemExit('the user has a module of this name')")
    for package in ("torch", "transformers"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('no process of a served job may need this')")
    server.routes[PATH] = says()
    arguments = ["run", "input.path=rows.jsonl", "output.path=out", "fetch.timeout=300"]
    arguments += ["model.name=served", "model.engine=openai", f"model.base_url={server.url}/v1"]
    command, environment = [PANSCAN, *arguments, f"resources.executor={executor}"], os.environ | {"HOME": str(home)}
    with Watched(command, sockets=True, cwd=tmp_path, env=environment) as run:
        run.until(lambda: "16/17 rows" in run.stderr)
        os.killpg(run.process.pid, signal.SIGINT)  # as a terminal does
        assert run.wait() == 130
        assert "To go on, run the same command" in run.stderr
        assert not [word for word in ("Traceback", "INFO", "WARN", ".cc:") if word in run.stderr]
        assert len(run.children) > 5 if executor == "ray" else not run.children
        assert run.survivors() == []
        assert run.addresses == {"127.0.0.1"}
    assert list(home.iterdir()) == []
    assert (len(stored(out)), manifest(out)["status"]) == (16, "interrupted")

    server.routes["/slow.png"] = encoded(picture(0))
    again = invoke(*arguments, cwd=tmp_path)
    assert (again.returncode, executors(out)) == (0, [executor, "local"])
    assert "17 of 17 row(s) done (16 of them before)" in again.stderr


def slowly(function, seconds):
    return lambda *given: time.sleep(seconds) or function(*given)


if __name__ == "__main__":
    if "resources.executor=ray" in sys.argv:
        from pipeline.execute.ray.sink import Sink

        Sink.flush = slowly(Sink.flush, 3.5)  # Ray's own handler would abort after 3 s
    writing.PartWriter.write = slowly(writing.PartWriter.write, 1)
    writing.COMMIT_SECONDS, progress._LINE_SECONDS = 600, 0.2
    run_command.run_job = partial(run_as, EchoWorker)
    app.main()
