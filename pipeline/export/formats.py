"""The export formats, by name."""

from collections.abc import Callable
from typing import Literal

from pipeline.export.chats import export_transformers
from pipeline.export.destination import Destination
from pipeline.export.markdown import export_markdown
from pipeline.manifest import Manifest
from pipeline.output import Output
from pipeline.terminal import say

Format = Literal["transformers", "markdown"]

# Each returns what it wrote, in words.
_WRITERS: dict[Format, Callable[[Output, Destination], str]] = {
    "transformers": export_transformers,
    "markdown": export_markdown,
}


def export(output: Output, destination: Destination, kind: Format) -> None:
    manifest = Manifest.require(output)
    destination.check_apart_from(output)
    say(f"Wrote {_WRITERS[kind](output, destination)} to {destination}.")
    if failed := manifest.counts.get("failed"):
        say(f"{failed:,} row(s) have no result: see {output}/errors.")
    if manifest.status != "finished":
        say(f"The last run is not finished: its status is {manifest.status}.")
