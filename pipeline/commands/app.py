"""The `panscan` command, and its exit statuses."""

import atexit
import gc
import io
import sys

import typer

from pipeline.commands import check, compare, export, report, run, schema, score, show, submit
from pipeline.errors import IncompleteError, RunFailedError
from pipeline.terminal import say
from stages.core.errors import UsageError
from stages.io.address import redact

app = typer.Typer(
    help="Run a vision-language model over a dataset of images and chats.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run.run,
    submit.submit,
    check.check,
    show.show,
    score.score,
    compare.compare,
    report.report,
    export.export,
    schema.schema,
):
    app.command()(command)


def main() -> None:
    # Importing torch makes millions of lasting objects. Scanning them takes a second then, and another at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # replies hold any character, whatever the locale has
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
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
