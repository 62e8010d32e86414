"""`panscan run`."""

import signal
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from itertools import count

import typer

from pipeline.cli.arguments import AsJson, Overwrite, Parts, Redo, Settings, with_parts
from pipeline.config.loading import load_config
from pipeline.errors import best_effort
from pipeline.run import run as run_job
from pipeline.store.files import Output
from pipeline.store.manifest import Manifest
from pipeline.terminal import put_json, say


def run(
    settings: Settings = None,
    overwrite: Overwrite = False,
    redo: Redo = None,
    parts: Parts = None,
    as_json: AsJson = False,
) -> None:
    """Run a job, or what is missing of it."""
    config = load_config(with_parts(settings, parts))
    output = Output(config.output.path)
    before = _last_run(output) if overwrite else None
    sigterms = count()  # only the first SIGTERM stops the run; a second would cut its clean-up short
    signal.signal(signal.SIGTERM, lambda *_: next(sigterms) or sys.exit(143))
    try:
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            result = run_job(config, overwrite=overwrite, redo=redo)
    except (KeyboardInterrupt, SystemExit) as stop:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        again = ", without --overwrite if `panscan status` shows this run's rows" * overwrite
        with best_effort("read the output"):
            again = " without --overwrite" if overwrite and _last_run(output) != before else ""
        say(f"Interrupted. The committed rows are kept in {output}. To go on, run the same command{again}.")
        if as_json:
            put_json({"ok": False, "error": "interrupted"})
        raise typer.Exit(130 if isinstance(stop, KeyboardInterrupt) else 143) from None
    if as_json:
        put_json(asdict(result))
    raise typer.Exit(0 if result.ok else 1)


def _last_run(output: Output) -> str | None:
    return manifest.run_id if (manifest := Manifest.load(output)) else None
