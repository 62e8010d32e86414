"""A job whose engine repeats the prompt: for tests of the pipeline that need real Ray, and no model."""

import json
from pathlib import Path

import pyarrow.parquet as pq

from pipeline.execution.job import DropPixels, Job
from pipeline.run import run_as
from stages.core.record import Reply
from stages.media.decode import Decode
from tests.support.harness import make_config


class Echo:
    name = "generate"

    async def __call__(self, record):
        sizes = " ".join(f"{picture.width}x{picture.height}" for picture in record.images)
        record.reply = Reply(f"{record.messages[-1].text} {sizes}".strip(), "stop", [1], [2])


class EchoJob(Job):
    def cpu_stages(self, meter):
        return [Decode(self.decode_options, meter), DropPixels(self.embed_images)]

    def engine(self, plan, meter):
        meter.count("engines_loaded")
        return Echo()

    def count_gpus(self, meter):
        return 0


def echo_config(folder, path, **sections):
    model = Path(folder, "model")
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text("{}")
    return make_config(str(model), path, sections.pop("output", Path(folder, "out")), **sections)


def run_echo(folder, path, overwrite=False, job_type=EchoJob, **sections):
    return run_as(job_type, echo_config(folder, path, **sections), overwrite)


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def stored(output, folder="data"):
    """The folder's rows by id, as a bare pyarrow reads them. No id may stand twice."""
    rows = pq.read_table(Path(output, folder)).to_pylist()
    by_id = {row["id"]: row for row in rows}
    assert len(by_id) == len(rows)
    return by_id


def manifest(output):
    return json.loads(Path(output, "run.json").read_text())
