"""Runs on the local executor whose writes come in a fixed order, so that a test can step in between any two."""

import shutil
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq

from pipeline.execution import commits, execute, local
from pipeline.execution.commits import write_parts
from pipeline.planning.resources import plan_local
from pipeline.run import run_as
from pipeline.store.output import LOCKS, Output
from pipeline.store.reading import consistently
from stages.core.errors import RowError
from tests.support.echo import Echo, EchoJob, echo_config

_serial = count()


class Killed(BaseException):
    pass


def run_local(
    folder,
    path,
    overwrite=False,
    failing=(),
    after_commit=None,
    generated=None,
    job_type=EchoJob,
    redo=None,
    **sections,
):
    """No two replies are equal, and each goes to `generated`. Rows with `failing` ids meet a server that is down."""

    class Numbered(Echo):
        async def __call__(self, record):
            if record.id in failing:
                raise RowError("http_503", "the server is down", retryable=True)
            await super().__call__(record)
            record.reply = replace(record.reply, text=f"{record.reply.text} #{next(_serial)}")
            (generated if generated is not None else []).append(record.reply.text)

    class NumberedJob(job_type):
        def engine(self, plan, meter):
            return Numbered()

        def count_gpus(self, meter):
            return 0

    def in_step(execution):
        for run in execution.runs:
            run.transaction.poll = lambda commits: None  # `after_commit` takes the place of its background passes

        def commit(*part):
            seconds = write_parts(*part)
            for run in execution.runs:
                (after_commit or settle)(run.transaction._replacer)
            return seconds

        execution.run.log.unlink()
        with patch.multiple(local, write_parts=commit, plan_local=_one_row_at_a_time):
            return local.run_locally(execution)

    with (
        patch.dict(execute._EXECUTORS, {"local": in_step}, clear=True),
        patch.object(execute, "_crash_in", lambda *_: None),  # or the run after a kill would go to Ray
        patch.object(commits, "_PART_ROWS", 2),
    ):
        return run_as(NumberedJob, echo_config(folder, path, **sections), overwrite, redo)


def _one_row_at_a_time(*given):
    plan = plan_local(*given)
    return replace(plan, engine=replace(plan.engine, calls=1))


def settle(replacer):
    if replacer:
        replacer.settle()


@contextmanager
def before_each_write(action):
    """Calls `action` before each file that a run writes or removes."""
    writing, remove = Output.writing, Output.remove

    def watched_writing(self, name):
        if self.claim:
            action()
        return writing(self, name)

    def watched_remove(self, name):
        if self.claim and self.exists(name):
            action()
        remove(self, name)

    with patch.multiple(Output, writing=watched_writing, remove=watched_remove):
        yield


@contextmanager
def killed_at(step, output):
    """As by SIGKILL: from this step on, nothing is written, not even to clean up. Yields a list, filled if it was."""
    steps, deaths = count(), []

    def maybe_die():
        if next(steps) >= step:
            raise Killed

    try:
        with before_each_write(maybe_die):
            yield deaths
    except Killed:
        deaths.append(step)
        for locks in list(Path(output).rglob(LOCKS)):  # the process lives on here, so its claims would too
            shutil.rmtree(locks, ignore_errors=True)


def on_disk(output, folder="data"):
    """Every row of a folder's parquet files, whatever the journal says."""
    return [row for part in sorted(Path(output, folder).glob("*.parquet")) for row in pq.read_table(part).to_pylist()]


def as_read(output):
    """The rows of each folder, as panscan's commands see them."""
    folders = ("data", "errors", "replaced")
    return consistently([Output(str(output))], lambda rows: {name: list(rows.rows(name)) for name in folders})


def responses(rows):
    return sorted(row["response"] for row in rows)
