"""A job whose engine repeats the prompt: for tests of the pipeline that need no model."""

import json
import os
from pathlib import Path

import pyarrow.parquet as pq

from pipeline.execute.worker import DropPixels, Worker
from pipeline.run import run_as
from pipeline.store.files import Output
from pipeline.store.manifest import history
from stages.chat.filters import FilterByImages
from stages.core.record import Reply
from stages.media.decode import Decode
from tests.support.models.harness import make_config


class Echo:
    name = "generate"

    async def __call__(self, record):
        sizes = " ".join(f"{picture.width}x{picture.height}" for picture in record.images)
        record.reply = Reply(f"{record.messages[-1].text} {sizes}".strip(), "stop", [1], [2])


class EchoWorker(Worker):
    def cpu_stages(self, meter):
        return [Decode(self.decode_options, meter), FilterByImages(), DropPixels(self.embed_images)]

    def engine(self, plan, meter):
        meter.count("engines_loaded")
        return Echo()

    def count_gpus(self, meter):
        return 0


def echo_config(folder, path, executor="local", **sections):
    sections["resources"] = {"executor": executor} | sections.get("resources", {})
    model = Path(folder, "model")
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text("{}")
    return make_config(str(model), path, sections.pop("output", Path(folder, "out")), **sections)


def run_echo(folder, path, overwrite=False, worker_type=EchoWorker, redo=None, **sections):
    """Checks that the rows ran on the executor that was asked for."""
    config = echo_config(folder, path, **sections)
    output = Output(config.output.path)
    earlier = {record.run_id for record in history(output)}
    try:
        return run_as(worker_type, config, overwrite, redo)
    finally:
        used = {record.executor for record in history(output) if record.run_id not in earlier}
        assert used <= {config.resources.executor, None}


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


def executors(output):
    """That of each run, from the first."""
    records = [json.loads(path.read_text()) for path in sorted(Path(output).glob("runs/*.json"), key=os.path.getmtime)]
    return [record["executor"] for record in records]


def questions(folder, count):
    return write_jsonl(folder / "rows.jsonl", [{"id": n, "question": f"q{n}"} for n in range(count)])
