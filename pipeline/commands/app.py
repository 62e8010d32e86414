"""The `panscan` command."""

import os
import signal
import sys
from itertools import count
from typing import Annotated

import typer

from pipeline.commands.check import check as check_job
from pipeline.commands.show import show_results, show_row
from pipeline.commands.submit import submit as submit_job
from pipeline.config.loading import load_config, load_evaluation
from pipeline.evaluation.compare import print_comparison
from pipeline.evaluation.score import print_scores
from pipeline.evaluation.score import score as score_output
from pipeline.evaluation.scores import last_settings
from pipeline.export import formats
from pipeline.export.destination import Destination
from pipeline.report.page import report as write_report
from pipeline.result import IncompleteError, RunFailedError
from pipeline.run import run as run_job
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.terminal import put, say
from stages.core.errors import UsageError
from stages.io.address import redact

app = typer.Typer(
    help="Run a vision-language model over a dataset of images and chats.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file, then overrides such as input.limit=10."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Discard the folder's results, once there is a new one.")]
OutputPath = Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's output.path.")]


@app.command()
def run(
    settings: Settings = None,
    overwrite: Overwrite = False,
) -> None:
    """Run a job, or what is missing of it."""
    config = load_config(settings or [])
    output = Output(config.output.path)
    before = _last_run(output) if overwrite else None
    sigterms = count()  # only the first stops the run, since a later one would cut its clean-up short
    signal.signal(signal.SIGTERM, lambda *_: next(sigterms) or sys.exit(143))
    try:
        result = run_job(config, overwrite=overwrite)
    except (KeyboardInterrupt, SystemExit) as stop:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        again = " without --overwrite" if overwrite and _last_run(output) != before else ""
        say(f"Interrupted. The committed rows are kept in {output}. To go on, run the same command{again}.")
        raise typer.Exit(130 if isinstance(stop, KeyboardInterrupt) else 143) from None
    raise typer.Exit(0 if result.ok else 1)


def _last_run(output: Output) -> str | None:
    return manifest.run_id if (manifest := Manifest.load(output)) else None


@app.command()
def submit(
    address: Annotated[str, typer.Option(metavar="URL", help="The cluster's dashboard, such as http://head:8265.")],
    settings: Settings = None,
    runtime_env: Annotated[str | None, typer.Option(metavar="FILE", help="A Ray runtime environment, in YAML.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id, and do not wait.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Send a job to a Ray cluster, and follow its log."""
    raise typer.Exit(submit_job(load_config(settings or []), address, runtime_env, overwrite, detach))


@app.command()
def check(
    settings: Settings = None,
    rows: Annotated[int, typer.Option(min=1, help="The size of the sample.")] = 16,
    prompts: Annotated[int, typer.Option(min=0, help="How many of its prompts to print.")] = 2,
) -> None:
    """Try a sample through every stage but the model."""
    config = load_config(settings or [], defaults={"output": {"path": os.devnull}})
    raise typer.Exit(0 if check_job(config, rows, prompts) else 1)


@app.command()
def show(
    output: OutputPath,
    row_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The row to show whole.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="The most results, and failures, to print. 0 prints all.")] = 50,
) -> None:
    """Print the results, or all about one row."""
    if row_id is None:
        show_results(Output(output), limit)
    else:
        show_row(Output(output), row_id)


@app.command()
def score(output: OutputPath, settings: Settings = None) -> None:
    """Score finished rows, with no model."""
    folder = Output(output)
    stored = Manifest.require(folder).config
    options = load_evaluation(settings or [], stored | {"evaluation": last_settings(folder) or stored["evaluation"]})
    print_scores(scores := score_output(folder, options))
    raise typer.Exit(1 if scores.missed else 0)


@app.command()
def compare(a: Annotated[str, typer.Argument(metavar="A")], b: Annotated[str, typer.Argument(metavar="B")]) -> None:
    """Compare two scored runs, row by row."""
    print_comparison(Output(a), Output(b))


@app.command()
def report(
    output: OutputPath,
    other: Annotated[str | None, typer.Argument(metavar="[B]", help="A second run, to show beside it.")] = None,
) -> None:
    """Write a page of HTML about a run, or about two."""
    put(write_report([Output(path) for path in (output, other) if path]))


@app.command()
def export(
    output: OutputPath,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The file or folder to write.")],
    kind: Annotated[formats.Format | None, typer.Option("--format", help="By default, from DEST's ending.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that exist, edited ones too.")] = False,
) -> None:
    """Write the results in another tool's format."""
    formats.export(Output(output), Destination(destination, overwrite), kind or formats.format_of(destination))


def main() -> None:
    try:
        app(prog_name="panscan")
    except UsageError as error:
        say(f"panscan: {redact(str(error))}")
        sys.exit(2)
    except IncompleteError as error:
        say(f"panscan: {error}.")
        sys.exit(1)
    except RunFailedError as error:
        say(f"panscan: the run failed: {error}. The committed rows are kept, and running it again does the rest.")
        sys.exit(1)
