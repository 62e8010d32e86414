"""`panscan export`."""

from typing import Annotated, Literal

import typer

from pipeline.cli.arguments import OutputPaths
from pipeline.results.export import formats
from pipeline.results.export.destination import Destination
from pipeline.results.reading import open_outputs

Format = Literal[*formats.FORMATS]  # type: ignore[valid-type]


def export(
    outputs: OutputPaths,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The file or folder to write.")],
    kind: Annotated[Format | None, typer.Option("--format", help="By default, from DEST's ending.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that exist, edited ones too.")] = False,
    template: Annotated[str | None, typer.Option(help="Of a caption, such as 'ohwx, {{ response }}'.")] = None,
) -> None:
    """Write the results in another tool's format."""
    kind = kind or formats.format_of(destination)
    formats.export(open_outputs(*outputs), Destination(destination, overwrite, template), kind)
