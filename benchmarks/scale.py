"""How time and memory grow with the rows, with an engine that does nothing. Each measurement has its own process."""

import argparse
import json
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.timed import NoModelJob, timed_run
from pipeline import Config
from pipeline.config.parts import read_options
from pipeline.config.stored import resolved
from pipeline.planning.survey import survey_input
from pipeline.planning.work import read_records
from pipeline.sources.reading import read_shard
from pipeline.store import schema
from pipeline.store.fingerprint import fingerprint_of
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from stages.core.record import Reply
from stages.engines.checkpoint import Checkpoint

RUN_ID = "20250101T000000-000000"


def job(folder: Path, name: str, rows: int) -> Config:
    with (folder / f"{name}.jsonl").open("w") as file:
        for n in range(rows):
            print(
                json.dumps({"id": f"row-{n}", "question": f"What is in photo {n}?", "image": f"{n % 1000}.jpg"}),
                file=file,
            )
    pools = {"fetch_actors": 1, "cpu_actors": 1, "engine_actors": 1, "gpus_per_engine": 0, "block_rows": 128}
    return Config.model_validate(
        {
            "input": {"path": file.name},
            "model": {"name": str(folder)},
            "output": {"path": f"{folder}/{name}"},
            "resources": pools,
        }
    )


def timed(config: Config) -> dict[str, float]:
    timing = timed_run(config, NoModelJob)
    driver = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"working": timing.seconds, "whole": timing.seconds + timing.startup, "driver": driver}


def measure(config: Config) -> dict[str, float]:
    """The tree's memory is its proportional set size, so the object store counts once."""
    peak = 0
    with own_process() as pool:
        run = pool.submit(timed, config)
        while not wait([run], timeout=1).done:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True)))
    return run.result() | {"tree": peak}


def pretend_done(config: Config) -> None:
    """Stores a result for every row, with its real fingerprint, without running it."""
    output, reading = Output(config.output.path), read_options(config)
    (work,) = survey_input(reading, config.fetch, output).work
    record = next(read_records(work, reading))
    record.reply = Reply("A reply.", "stop", [], [])
    rows = (
        schema.data_row(replace(record, id=row_id, fingerprint=fingerprint_of(row, config.input)), config.output)
        for row_id, row in read_shard(work.shard, reading)
    )
    for number in range(0, len(work.keys), 100_000):
        output.write_part("data", f"part-{RUN_ID}-{number}", islice(rows, 100_000), schema.DATA)
    Manifest.start(RUN_ID, resolved(config), Checkpoint(config.model.name)).save(output)


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[20_000, 200_000])
    parser.add_argument("--done", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("config.json").write_text("{}")
        for n in range(1000):
            Image.new("RGB", (32, 32), (n % 256, n // 4, 0)).save(folder / f"{n}.jpg")
        for rows in arguments.rows:
            run = measure(job(folder, f"rows-{rows}", rows))
            print(
                f"{rows:,} rows: {run['working'] / rows * 1e3:.3f} ms a row after start-up; peak memory "
                f"{run['tree'] / 1e6:,.0f} MB in all, {run['driver'] / 1e6:,.0f} MB in the driver",
                flush=True,
            )
        if done := arguments.done:
            fresh = measure(job(folder, "fresh", 1000))
            with own_process() as pool:
                pool.submit(pretend_done, job(folder, "grown", done)).result()
            grown = measure(job(folder, "grown", done + 1000))
            print(
                f"1,000 new rows: {fresh['whole']:.1f} s alone, and {grown['whole']:.1f} s beside {done:,} finished; "
                f"the driver's peak grew by {(grown['driver'] - fresh['driver']) / done:.1f} bytes for each"
            )


if __name__ == "__main__":
    main()
