"""The arguments that several commands take."""

from typing import Annotated

import typer

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file, then overrides such as input.limit=10."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Discard the folder's results, once there is a new one.")]
OutputPath = Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's output.path.")]
