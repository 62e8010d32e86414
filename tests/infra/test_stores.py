"""The command, with its input, images and output on MinIO, on Azurite and on a GCS emulator."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cache

import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.infra.store_servers import AZURE_KEY, SECRET, serving
from tests.support.clusters import wait_for
from tests.support.paths import ROOT
from tests.support.processes import Watched
from tests.support.stores import Link

SCHEMES = ("s3", "az", "gs")
on_each = pytest.mark.parametrize("scheme", SCHEMES)
STEP = """
import os, time

def describe(row):
    while os.path.exists(f"hold-{row['id']}"):
        time.sleep(0.1)
    return " ".join([row["question"], *(f"{image.width}x{image.height}" for image in row["images"])])
"""


@pytest.fixture(scope="module")
def servers(tools, tmp_path_factory):
    """Each starts when it is first asked for."""
    with ExitStack() as stack:
        yield cache(lambda scheme: stack.enter_context(serving(scheme, tools, tmp_path_factory.mktemp(scheme))))


class Job:
    def __init__(self, server, folder, rows, images=4):
        """The first rows have an image each."""
        self.server, self.files, self.folder = server, server.files, folder
        self.path = f"bucket/{folder.name}"
        self.url = f"{server.scheme}://{self.path}"
        self.expected = {str(n): f"q{n} {n + 1}x5" if n < images else f"q{n}" for n in range(rows)}
        for n in range(images):
            Image.new("RGB", (n + 1, 5)).save(picture := io.BytesIO(), "png")
            self.files.pipe_file(f"{self.path}/in/photo {n}.png", picture.getvalue())
        lines = ({"id": n, "question": f"q{n}", "image": f"photo {n}.png" if n < images else None} for n in range(rows))
        self.files.pipe_file(f"{self.path}/in/rows.jsonl", "\n".join(map(json.dumps, lines)).encode())
        folder.mkdir(exist_ok=True)
        (folder / "step.py").write_text(STEP)

    def command(self, *arguments, through=None, prefix=()):
        environment = os.environ | self.server.environment(through and through.url) | {"PYTHONPATH": str(ROOT)}
        command = [*prefix, sys.executable, "-m", "pipeline", *arguments]
        return Watched(command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, text=True)

    def start(self, *settings, **options):
        job = f"input.path={self.url}/in/rows.jsonl", f"output.path={self.url}/out", "--json"
        return self.command("run", *job, "steps=[{name: said, function: 'step.py:describe'}]", *settings, **options)

    def run(self, *settings):
        with self.start(*settings) as run:
            return finished(run)

    def names(self, folder):
        return self.files.glob(f"{self.path}/out/{folder}")

    def check(self):
        """As a bare reader sees it."""
        rows, errors = (
            [
                row
                for name in self.names(f"said/{folder}/*.parquet")
                for row in pq.read_table(io.BytesIO(self.files.cat_file(name))).to_pylist()
            ]
            for folder in ("data", "errors")
        )
        assert errors == []
        assert sorted((row["id"], row["response"]) for row in rows) == sorted(self.expected.items())
        assert self.names(".locks/*") + self.names(".staging/*") == []


def finished(run):
    assert run.wait() == 0, run.stderr
    assert not [text for text in (SECRET, AZURE_KEY, "Traceback") if text in run.stderr], run.stderr
    return json.loads(run.process.stdout.read() or "null")


@pytest.mark.parametrize("scheme", ["s3", *(pytest.param(one, marks=pytest.mark.slow) for one in SCHEMES[1:])])
def test_a_job_runs_and_then_does_only_its_changed_rows(servers, scheme, tmp_path):
    job = Job(servers(scheme), tmp_path, rows=6)
    assert job.run()["done"] == 6
    job.check()
    job.files.pipe_file(
        f"{job.path}/in/rows.jsonl", job.files.cat_file(f"{job.path}/in/rows.jsonl").replace(b"q5", b"r5")
    )
    job.expected["5"] = "r5"
    assert job.run()["skipped"] == 5
    job.check()


@pytest.mark.slow
@on_each
def test_a_folder_of_images_is_an_input(servers, scheme, tmp_path):
    job = Job(servers(scheme), tmp_path, rows=0)
    (tmp_path / "step.py").write_text("def describe(row): return str(row['images'][0].width)")
    job.expected = {f"photo {n}.png": str(n + 1) for n in range(4)}
    assert job.run(f"input.path={job.url}/in/*.png")["done"] == 4
    job.files.rm_file(f"{job.path}/in/rows.jsonl")
    assert job.run(f"input.path={job.url}/in")["skipped"] == 4
    job.check()


@pytest.mark.slow
@on_each
def test_a_large_job_is_killed_resumed_compacted_and_exported(servers, scheme, tmp_path):
    job = Job(servers(scheme), tmp_path, rows=72_000)
    lines = job.files.cat_file(f"{job.path}/in/rows.jsonl").splitlines(keepends=True)
    for number in range(4):  # the last is scanned by a task
        job.files.pipe_file(f"{job.path}/in/quarter-{number}.jsonl", b"".join(lines[number::4]))
    with job.start(quarters := f"input.path={job.url}/in/quarter-*.jsonl", "resources.executor=ray") as killed:
        killed.until(lambda: job.names("said/data/part-*"))
        assert "Planning on Ray" in killed.stderr
    assert job.names(".locks/*.json")
    resumed = job.run(quarters, "resources.executor=local")
    assert 0 < resumed["skipped"] < resumed["done"] == 72_000
    job.check()
    assert [name.rpartition("/")[2].partition("-")[0] for name in job.names("said/data/*")] == ["merged"]
    with job.command("export", f"{job.url}/out/said", f"{job.url}/replies.jsonl") as export:
        assert export.wait() == 0, export.stderr
    exported = map(json.loads, job.files.cat_file(f"{job.path}/replies.jsonl").splitlines())
    assert sorted((str(row["id"]), row["response"]) for row in exported) == sorted(job.expected.items())


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "honours"), [("s3", True), ("az", True), ("gs", False)])
def test_of_two_runs_that_race_one_writes_whether_or_not_the_store_honours_the_condition(
    servers, scheme, honours, tmp_path
):
    job, elsewhere = Job(servers(scheme), tmp_path, rows=6), ("unshare", "--pid", "--fork", "--mount-proc")
    job.files.pipe_file(taken := f"{job.path}/taken", b"first")
    with pytest.raises(OSError) if honours else ExitStack():
        job.files.pipe_file(taken, b"second", mode="create")
    assert job.files.cat_file(taken) == (b"first" if honours else b"second")
    (hold := tmp_path / "hold-0").touch()
    with ExitStack() as stack:
        # Both are stopped at their claims, each having seen no other, and are let go together.
        links = [stack.enter_context(Link(job.server.port)) for _ in range(2)]
        for link in links:
            link.cut_at(r'^PUT \S+locks(/|%2F)claim|"name": "\S+locks/claim', "hangs")
        runs = [stack.enter_context(job.start(through=link, prefix=elsewhere)) for link in links]
        wait_for(lambda: all(link.went_down for link in links), explain=lambda: runs[0].stderr)
        for link in links:
            link.mend()
        loser = wait_for(lambda: next((run for run in runs if run.process.poll() is not None), None))
        assert (loser.wait(), "another run is writing" in loser.stderr) == (2, True), loser.stderr
        hold.unlink()
        assert finished(runs[1 - runs.index(loser)])["done"] == 6
    job.check()


# The request at which the store goes away, as any of the three clients words it.
MOMENTS = {
    "input": r"^GET \S+rows\.jsonl(\?alt=media\S*)? ",
    "images": r"^(GET|HEAD) \S+photo",
    "planning": r"^GET \S+index(/|%2F)input-",
    "writing": r'^PUT \S+part-|"name": "\S+part-',
    "heartbeat": r'^PUT \S+\.beat|"name": "\S+\.beat',
    "committing": r"^DELETE \S+staged",
}
FAULTS = ("refuses", "hangs", "busy")


@pytest.mark.slow
def test_jobs_wait_out_a_minute_with_no_store_wherever_it_falls_and_can_be_stopped(servers, tmp_path):
    """They all wait side by side. Each store meets each fault twice."""
    cases = {}
    with ExitStack() as stack:

        def start(name, scheme, moment, fault, *settings):
            job, link = Job(servers(scheme), tmp_path / name, rows=6), stack.enter_context(Link(servers(scheme).port))
            link.cut_at(MOMENTS[moment], fault)
            if moment == "heartbeat":
                (job.folder / "hold-5").touch()
            cases[name] = job, link, (run := stack.enter_context(job.start(*settings, through=link)))
            run.until(lambda: link.went_down or moment == "heartbeat")

        for first, scheme in enumerate(SCHEMES):
            for number, moment in enumerate(MOMENTS, first):
                start(f"{scheme}-{moment}", scheme, moment, FAULTS[number % 3])
        riders = dict(cases)
        for scheme, moment, fault in zip(SCHEMES, ("writing", "planning", "input"), FAULTS, strict=True):
            start(f"{scheme}-stopped", scheme, moment, fault)
            start(f"{scheme}-impatient", scheme, moment, fault, "resources.outage_minutes=0.05")

        down = dict(riders)
        while down:
            for name, (job, link, run) in list(down.items()):
                assert run.process.poll() is None, f"{name}: {run.stderr}"
                if link.went_down and time.monotonic() > link.went_down + 60:
                    link.mend()
                    (job.folder / "hold-5").unlink(missing_ok=True)
                    del down[name]
            time.sleep(0.5)
        for job, _, run in riders.values():
            assert finished(run)["done"] == 6
            told = [line for line in run.stderr.splitlines() if line.startswith(f"{job.server.scheme}://bucket is ")]
            assert [line.split()[2] for line in told] == ["down", "back."], run.stderr
            job.check()

        for scheme in SCHEMES:
            _, _, run = cases[f"{scheme}-stopped"]
            run.until(lambda run=run: "Waiting up to 15 minute(s)" in run.stderr)
            run.process.send_signal(signal.SIGINT)
            assert (run.wait(), "Traceback" in run.stderr) == (130, False), run.stderr
            job, _, run = cases[f"{scheme}-impatient"]
            assert run.wait() == 1, run.stderr
            assert f"the run failed: {scheme}://bucket has been down for 0.05 minute(s)" in run.stderr
            job.run()
            job.check()


@pytest.mark.slow
def test_rays_tasks_and_actors_wait_too(servers, tmp_path):
    """The input is on one store and the output on another, and each is away for longer than its client tries."""
    source, job = Job(servers("gs"), tmp_path, rows=6), Job(servers("s3"), tmp_path, rows=6)
    with Link(source.server.port) as reading, Link(job.server.port) as writing, pytest.MonkeyPatch.context() as patch:
        for name, value in source.server.environment(reading.url).items():
            patch.setenv(name, value)
        writing.cut_at(MOMENTS["writing"], "refuses")
        with job.start(
            f"input.path={source.url}/in/rows.jsonl", "resources.executor=ray", "fetch.retries=0", through=writing
        ) as run:
            run.until(lambda: "Executor: ray" in run.stderr)  # so the driver has read it, and a task is next
            reading.cut_at(MOMENTS["input"], "refuses")
            for link, then in ((reading, "images"), (reading, None), (writing, None)):
                run.until(lambda link=link: link.went_down and time.monotonic() > link.went_down + 60)
                link.went_down = None
                if then:
                    link.cut_at(MOMENTS[then], "refuses")
                link.mend()
            assert finished(run)["done"] == 6
            assert [f"{scheme}://bucket is down" in run.stderr for scheme in ("gs", "s3")] == [True, True]
    job.check()
