"""How time and memory grow with the rows, with an engine that does nothing, on a cluster of two nodes on loopback.

Each job has a driver process of its own. `--only` picks the measurements.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from pipeline.cli import app
from pipeline.cli import run as run_command
from pipeline.config.loading import load_config
from pipeline.config.recipe import read_options
from pipeline.config.stored import resolved
from pipeline.execute import writing
from pipeline.inputs.listing import list_input
from pipeline.inputs.reading import read_shard
from pipeline.plan.records import RecordMaker
from pipeline.run import run_as
from pipeline.store import schema
from pipeline.store.files import MANIFEST, Output
from pipeline.store.fingerprint import fingerprint_of, stored_form
from pipeline.store.manifest import Manifest
from pipeline.store.row_groups import regrouped, write_tables
from stages.core.record import Record, Reply
from stages.engines.checkpoint import find_checkpoint
from tests.support.clusters import Cluster
from tests.support.jobs.echo import EchoWorker

RUN_ID = "20250101T000000-000000"
_FILE_ROWS = 1_000_000


@dataclass
class Measured:
    seconds: float = 0
    first_result: float = 0
    driver_mb: float = 0
    all_mb: float = 0  # the proportional set size, so the object store counts once
    cpu_at_first_result: float = 0
    cpu: float = 0


def measure(
    command: list[str], environment: dict[str, str], out: Path, stop: bool = False, tree: bool = False
) -> Measured:
    """With `stop`, the job is ended at its first result."""
    found, start = Measured(), time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        driver = psutil.Popen([sys.executable, "-m", *command], env=environment, stdout=log, stderr=subprocess.STDOUT)
        while driver.poll() is None:
            with suppress(psutil.Error):
                found.driver_mb = max(found.driver_mb, driver.memory_info().rss / 1e6)
                found.cpu = sum(driver.cpu_times()[:2])
                members = [driver, *driver.children(recursive=True)] if tree else []
                found.all_mb = max(found.all_mb, sum(one.memory_full_info().pss for one in members) / 1e6)
            if not found.first_result and next(out.glob("data/part-*"), None):
                found.first_result, found.cpu_at_first_result = time.monotonic() - start, found.cpu
                if stop:
                    driver.terminate()
            time.sleep(1 if tree else 0.2)
        log.seek(0)
        assert driver.returncode in (0, 143), log.read()
    return replace(found, seconds=time.monotonic() - start)


def write_rows(path: Path, first: int, count: int) -> Path:
    path.parent.mkdir(exist_ok=True)
    line = '{{"id": "row-{0}", "question": "What is in photo {0}?", "answer": "A reply."}}\n'
    with path.open("w") as file:
        file.writelines(map(line.format, range(first, first + count)))
    return path


def settings(folder: Path, source: Path, name: str, *more: str) -> list[str]:
    paths = [f"input.path={source}", f"model.name={folder}", f"output.path={folder}/{name}"]
    return [*paths, "input.images=[]", "resources.executor=ray", "resources.engine_actors=1", *more]


def job(folder: Path, environment: dict[str, str], source: Path, name: str, *more: str, **how: bool) -> Measured:
    command = ["benchmarks.scale", "run", *settings(folder, source, name, *more)]
    return measure(command, environment, folder / name, **how)


def first_result(folder: Path, environment: dict[str, str], rows: int) -> None:
    small = job(folder, environment, write_rows(folder / "small.jsonl", 0, 1000), "small", stop=True)
    large = job(folder, environment, write_rows(folder / "large.jsonl", 0, rows), "large", stop=True)
    print(f"First result: {small.first_result:.1f} s of 1,000 rows, {large.first_result:.1f} s of {rows:,} in one file")


def driver(folder: Path, environment: dict[str, str], rows: int) -> None:
    for count in (rows // 100, rows // 10):
        run = job(folder, environment, write_rows(folder / "driver.jsonl", 0, count), f"driver-{count}")
        each = (run.cpu - run.cpu_at_first_result) / count * 1e6
        print(f"{count:,} rows: {run.seconds:.0f} s, {run.driver_mb:.0f} MB, {each:.1f} µs a row")


def pretend_done(given: list[str], number: int) -> None:
    """Stores a result for each row of one file, with its real fingerprint, without running it."""
    config = load_config(given)
    make, output = RecordMaker(reading := read_options(config)), Output(config.output.path)
    shard, ids, fingerprints = list_input(config.input, output.holds).shards[number], [], []
    for row_id, row in read_shard(shard, reading):
        ids.append(row_id)
        fingerprints.append(stored_form(Record(row_id, fingerprint=fingerprint_of(row, reading.input)[0])))
    like = schema.data_row(replace(make(row_id, row, None, {}), reply=Reply("A reply.", "stop", [], [])), config.output)
    table = pa.Table.from_pylist([like], schema.DATA).take(np.zeros(len(ids), int))
    for name, values in (("id", ids), ("fingerprint", fingerprints)):
        table = table.set_column(table.column_names.index(name), name, pa.array(values))
    with output.writing(f"data/merged-{RUN_ID}-{number}.parquet") as file:
        write_tables(file, regrouped(table.to_batches(8192)), schema.DATA)
    manifest = Manifest.start(RUN_ID, resolved(config), find_checkpoint(config.model).hashed())
    output.write(MANIFEST, manifest.model_copy(update={"status": "finished"}).content)


def rerun(folder: Path, environment: dict[str, str], rows: int) -> None:
    for number, first in enumerate(firsts := range(0, rows, _FILE_ROWS)):
        write_rows(folder / f"grown/{number:03}.jsonl", first, min(_FILE_ROWS, rows - first))
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(pretend_done, settings(folder, folder / "grown", "done")), range(len(firsts))))
    cold = job(folder, environment, folder / "grown", "done")
    alone = job(folder, environment, write_rows(folder / "grown/new.jsonl", rows, 1000), "alone")
    beside = job(folder, environment, folder / "grown", "done")
    assert json.loads((folder / "done/run.json").read_text())["counts"]["skipped"] == rows
    print(f"1,000 new rows: {alone.seconds:.1f} s alone, {beside.seconds:.1f} s beside {rows:,} finished rows")
    print(f"With no index: {cold.seconds:.0f} s. The driver: {alone.driver_mb:.0f} and {beside.driver_mb:.0f} MB")


def commands(folder: Path, environment: dict[str, str], rows: int) -> None:
    """On the output that `rerun` has made."""
    out = str(folder / "done")
    for command in (
        ["show", out, f"row-{rows - 1}"],
        ["status", out],
        ["score", out, "evaluation.reference=answer", "evaluation.metrics=exact_match"],
        ["report", out],
        *(["export", out, f"{folder}/export.{ending}"] for ending in ("jsonl", "csv", "parquet")),
    ):
        run = measure(["pipeline", *command], environment, folder)
        name = command[0] + Path(command[-1]).suffix * (command[0] == "export")
        print(f"{name}: {run.seconds:.1f} s, {run.driver_mb:.0f} MB", flush=True)


def pdf(folder: Path, _: dict[str, str], __: int) -> None:
    """On an embedded Ray, so that every process is the driver's."""
    for pages in (40, 400):
        canvas, noise = Canvas(str(path := folder / f"{pages}.pdf")), np.random.default_rng(0)
        for _page in range(pages):
            canvas.drawImage(
                ImageReader(Image.fromarray(noise.integers(0, 256, (228, 228, 3), np.uint8))), 0, 0, 595, 842
            )
            canvas.showPage()
        canvas.save()
        run = job(folder, dict(os.environ), path, f"pdf-{pages}", "input.images=image", "prompt.user=Read.", tree=True)
        print(f"{pages} pages, {path.stat().st_size / 1e6:.0f} MB: {run.all_mb:,.0f} MB in all processes")


MEASUREMENTS: list[Callable[[Path, dict[str, str], int], None]] = [first_result, driver, rerun, commands, pdf]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--only", nargs="*", choices=[one.__name__ for one in MEASUREMENTS])
    parser.add_argument("--folder", help="to keep the files in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Cluster(cpus=1) as cluster:
        cluster.add_node(cpus=1)
        (folder := Path(arguments.folder or name)).joinpath("config.json").write_text("{}")
        for measurement in (one for one in MEASUREMENTS if one.__name__ in (arguments.only or [one.__name__])):
            measurement(folder, cluster.environment | {"RAY_ADDRESS": cluster.address}, arguments.rows)
            sys.stdout.flush()


if __name__ == "__main__" and sys.argv[1:2] == ["run"]:
    writing.COMMIT_SECONDS = 1  # so that the first result is seen when it is there
    run_command.run_job = partial(run_as, EchoWorker)
    app.main()
elif __name__ == "__main__":
    main()
