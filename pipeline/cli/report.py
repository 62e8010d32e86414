"""`panscan report`."""

from typing import Annotated

import typer

from pipeline.cli.arguments import OutputPath
from pipeline.results.reading import open_outputs
from pipeline.results.report.page import report as write_report
from pipeline.terminal import put


def report(
    output: OutputPath,
    other: Annotated[str | None, typer.Argument(metavar="[B]", help="A second run, to show beside it.")] = None,
) -> None:
    """Write a page of HTML about a run, or about two."""
    put(write_report([open_outputs(path) for path in (output, other) if path]))
