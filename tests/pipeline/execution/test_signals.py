"""SIGTERM to a job on its embedded Ray. Run as a module, this file is the command, with a slow store."""

import signal
import sys
import time
from functools import partial

from pipeline.commands import app
from pipeline.commands import run as run_command
from pipeline.execution import commits
from pipeline.execution.ray import sink
from pipeline.run import run_as
from tests.support.echo import EchoJob, manifest, stored, write_jsonl
from tests.support.paths import ROOT
from tests.support.processes import Watched


def test_sigterm_commits_the_finished_rows_however_slowly_and_often_it_comes(tmp_path, server):
    server.routes["/slow.png"] = lambda handler: handler.rfile.read(1)  # answers never
    rows = [{"question": f"q{n}"} for n in range(16)] + [{"question": "q", "image": f"{server.url}/slow.png"}]
    (tmp_path / "config.json").write_text("{}")
    settings = [f"input.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", f"model.name={tmp_path}"]
    settings += [f"output.path={(out := tmp_path / 'out')}", "resources.block_rows=4", "fetch.timeout=300"]
    settings += ["resources.executor=ray"]
    with Watched([sys.executable, "-m", __name__, "run", *settings], cwd=ROOT) as run:
        run.until(lambda: "16/17 rows" in run.stderr)
        assert stored(out) == {}
        run.until(lambda: run.process.poll() is not None or run.process.send_signal(signal.SIGTERM))
        assert (run.process.returncode, len(stored(out))) == (143, 16), run.stderr
    assert (manifest(out)["status"], list(out.glob(".*"))) == ("interrupted", [])


if __name__ == "__main__":
    from pipeline.monitoring import progress

    flush = sink.Sink.flush
    sink.Sink.flush = lambda *given: time.sleep(3.5) or flush(*given)  # Ray's own handler would abort after 3 s
    commits.COMMIT_SECONDS, progress._LINE_SECONDS = 600, 0.2
    run_command.run_job = partial(run_as, EchoJob)
    app.main()
