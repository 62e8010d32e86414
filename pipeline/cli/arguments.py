"""The arguments that several commands take."""

from typing import Annotated

import typer

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file, then overrides such as input.limit=10."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Discard the folder's results, once there is a new one.")]
Redo = Annotated[
    str | None, typer.Option(metavar="EXPR", help="Do these rows again, such as \"finish_reason == 'length'\".")
]
Parts = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Run N drivers, for a cluster that one cannot fill.")
]
_OUTPUT = "A job's output.path. A pattern, or a folder of outputs, takes several as one."
OutputPath = Annotated[str, typer.Argument(metavar="OUTPUT", help=_OUTPUT)]
OutputPaths = Annotated[list[str], typer.Argument(metavar="OUTPUT...", help=_OUTPUT)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the outcome as one line of JSON, for a scheduler.")]


def with_parts(settings: list[str] | None, parts: int | None) -> list[str]:
    return [*(settings or []), *([f"resources.parts={parts}"] if parts else [])]
