"""`panscan export`."""

from typing import Annotated, Literal

import typer

from pipeline.commands.arguments import OutputPath
from pipeline.export import formats
from pipeline.export.destination import Destination
from pipeline.store.output import Output

Format = Literal[*formats.FORMATS]  # type: ignore[valid-type]


def export(
    output: OutputPath,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The file or folder to write.")],
    kind: Annotated[Format | None, typer.Option("--format", help="By default, from DEST's ending.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that exist, edited ones too.")] = False,
) -> None:
    """Write the results in another tool's format."""
    formats.export(Output(output), Destination(destination, overwrite), kind or formats.format_of(destination))
