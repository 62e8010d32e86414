"""Real runs with no Ray: only the graph is replaced, by a loop over the same stages and the same commits."""

import shutil
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq

from pipeline.execution.block import Block
from pipeline.execution.ray import sink
from stages.core.apply import apply
from pipeline.run import _Run, run_as
from pipeline.store.output import LOCKS, Output
from pipeline.store.snapshot import consistently
from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.record import Reply
from tests.support.echo import EchoJob, echo_config
from tests.support.harness import fetched

_serial = count()


class Killed(BaseException):
    pass


def run_local(
    folder, path, overwrite=False, failing=(), after_commit=None, generated=None, job_type=EchoJob, **sections
):
    """No two replies are equal, and each goes to `generated`. Rows with `failing` ids meet a server that is down."""

    def process(self, progress, signals):
        stages, parts = self._job.cpu_stages(Meter()), count(1)
        for table in (block.to_arrow() for work in self._survey.work for block in self._job.read(work, 2)):
            records = fetched(Block.from_arrow(table).records, self._job.fetch(Meter()))
            for record in records:
                apply(stages, record, Meter())
                if not record.failure and record.id in failing:
                    record.fail("generate", RowError("http_503", "the server is down", retryable=True))
                if not record.failure:
                    sizes = "".join(f" {picture.width}x{picture.height}" for picture in record.images)
                    record.reply = Reply(f"{record.messages[-1].text}{sizes} #{next(_serial)}", "stop", [1], [2])
                    (generated if generated is not None else []).append(record.reply.text)
            self.transaction.begin()
            table, name = Block(records).to_arrow(), f"part-{self._manifest.run_id}-{next(parts):05}"
            sink.write_part(self._output, self._config.output, name, table)
            self._tally.add(sink.tally_block(table))
            (after_commit or settle)(self.transaction._replacer)

    with patch.object(_Run, "_process", process):
        return run_as(job_type, echo_config(folder, path, **sections), overwrite)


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
        shutil.rmtree(Path(output, LOCKS), ignore_errors=True)  # the process lives on here, so its claim would too


def on_disk(output, folder="data"):
    """Every row of a folder's parquet files, whatever the journal says."""
    return [row for part in sorted(Path(output, folder).glob("*.parquet")) for row in pq.read_table(part).to_pylist()]


def as_read(output):
    """The rows of each folder, as panscan's commands see them."""
    folders = ("data", "errors", "replaced")
    return consistently([Output(str(output))], lambda rows: {name: list(rows.rows(name)) for name in folders})


def responses(rows):
    return sorted(row["response"] for row in rows)
