"""`panscan compare`."""

from typing import Annotated

import typer

from pipeline.results.evaluation.compare import print_comparison
from pipeline.results.reading import open_outputs


def compare(
    a: Annotated[str, typer.Argument(metavar="A")],
    b: Annotated[str, typer.Argument(metavar="B")],
    limit: Annotated[int, typer.Option(min=0, help="The most differing replies to print. 0 prints all.")] = 20,
) -> None:
    """Compare two runs, row by row: their scores, or else their replies."""
    print_comparison(open_outputs(a), open_outputs(b), limit)
