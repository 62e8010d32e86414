"""`panscan compare`."""

from typing import Annotated

import typer

from pipeline.evaluation.compare import print_comparison
from pipeline.store.output import Output


def compare(a: Annotated[str, typer.Argument(metavar="A")], b: Annotated[str, typer.Argument(metavar="B")]) -> None:
    """Compare two scored runs, row by row."""
    print_comparison(Output(a), Output(b))
