"""A job slow enough to be shot at, whose right replies are known. `python -m tests.support.jobs.faults` runs it."""

import asyncio
import os
import signal
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pipeline.cli import app
from pipeline.cli import run as run_command
from pipeline.execute import writing
from pipeline.inputs import splitting
from pipeline.plan import scan
from pipeline.run import run_as
from stages.engines.base import EngineDiedError
from tests.support.jobs.echo import Echo, EchoWorker, manifest, stored, write_jsonl
from tests.support.models.chats import encoded, picture
from tests.support.paths import ROOT
from tests.support.processes import Watched

LARGE = "DRILL_PLANS_AS_LARGE"  # in the environment
STEPS = "steps=[{name: one}, {name: two, prompt: {user: '{{ one }}!'}}]"


def maybe_die(stage, record, folder):
    """A row's question can ask a stage to die once, or each time."""
    question, trace = record.messages[0].text, folder / f"died-in-{stage}"
    if question == f"kill {stage}" or (question == f"hit {stage} once" and not trace.exists()):
        trace.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if question == f"fault {stage} once" and not (trace := folder / "faulted").exists():
        trace.touch()
        raise EngineDiedError from RuntimeError("CUDA error: an illegal memory access\nand advice")


class SlowWorker(EchoWorker):
    @property
    def folder(self):
        return Path(self.engine_settings.checkpoint.name).parent

    def fetch(self, meter):
        fetch = super().fetch(meter)

        async def fragile(record):
            maybe_die("fetch", record, self.folder)
            await fetch(record)

        fragile.name = "fetch"
        return fragile

    def cpu_stages(self, meter):
        fragile = partial(maybe_die, "decode", folder=self.folder)
        fragile.name = "decode"
        return [fragile, *super().cpu_stages(meter)]

    def engine(self, plan, meter):
        slots = asyncio.Semaphore(8)

        async def slow(record):
            async with slots:
                maybe_die("generate", record, self.folder)
                crawl = (self.folder / "crawl").exists()
                await asyncio.sleep(crawl + 0.05 + int(record.id) % 5 * 0.04)  # so blocks end out of order
            meter.count(f"rows_on_gpus_{os.environ.get('CUDA_VISIBLE_DEVICES')}_of_{os.getppid()}")
            await Echo()(record)

        slow.name = "generate"
        return slow


class FaultTest:
    """An input in which each 50th image is broken, and the commands that run it."""

    def __init__(self, folder, rows, environment=None, output=None, questions=None, steps=False):
        self.steps = steps
        self.folder, self.environment = Path(folder), environment
        self.output = output or self.folder / "out"
        (self.folder / "model").mkdir(exist_ok=True)
        (self.folder / "model/config.json").write_text("{}")
        for n in range(50):
            (self.folder / f"{n}.png").write_bytes(encoded(picture(n, (n + 1, 9))) if n else b"broken")
        questions = {n: f"q{n}" for n in range(rows)} | (questions or {})
        write_jsonl(
            self.folder / "rows.jsonl",
            [{"id": n, "question": q, "image": f"{n % 50}.png"} for n, q in questions.items()],
        )
        self.replies = {str(n): f"{q} {n % 50 + 1}x9" for n, q in questions.items() if n % 50 and "kill" not in q}
        self.failures = {str(n) for n in questions} - self.replies.keys()

    def start(self, *settings, executor="ray"):
        paths = [
            f"input.path={self.folder}/rows.jsonl",
            f"model.name={self.folder}/model",
            f"output.path={self.output}",
        ]
        command = [
            sys.executable,
            "-m",
            "tests.support.jobs.faults",
            "run",
            *paths,
            f"resources.executor={executor}",
            *settings,
            *[STEPS] * self.steps,
        ]
        return Watched(command, env=self.environment, cwd=ROOT)

    def finish(self, *settings, executor="ray"):
        with self.start(*settings, executor=executor) as run:
            assert run.wait() == 0, run.stderr
            return run.stderr

    @contextmanager
    def crawling(self):
        """Keeps the job from ending before a test has done its harm."""
        (self.folder / "crawl").touch()
        yield
        (self.folder / "crawl").unlink()

    def parts(self):
        return len(list(self.folder.glob("out/data/part-*")))

    def check(self, output=None):
        if self.steps:
            output, second = self.output / "one", self.output / "two"
            expected = {key: f"{reply}! {reply.rpartition(' ')[2]}" for key, reply in self.replies.items()}
            assert {key: row["response"] for key, row in stored(second).items()} == expected
            assert stored(second, "errors").keys() == self.failures
        assert {key: row["response"] for key, row in stored(output or self.output).items()} == self.replies
        assert stored(output or self.output, "errors").keys() == self.failures
        assert manifest(output or self.output)["executor"] == "ray"


if __name__ == "__main__":
    from tests.support.jobs.faults import SlowWorker as ImportableWorker

    writing.COMMIT_SECONDS = 0.5
    if os.environ.get(LARGE):
        scan.MOST_ROWS_HERE, splitting.SPAN_BYTES = 50, 8000
    run_command.run_job = partial(run_as, ImportableWorker)
    app.main()
