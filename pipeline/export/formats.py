"""The export formats, by name."""

from collections.abc import Callable
from typing import Literal

from pipeline.export.batch_results import export_openai
from pipeline.export.captions import export_txt
from pipeline.export.chats import export_transformers
from pipeline.export.destination import Destination
from pipeline.export.flat import export_csv, export_jsonl, export_parquet
from pipeline.export.markdown import export_markdown
from pipeline.export.training import export_chat
from pipeline.manifest import Manifest
from pipeline.output import Output
from pipeline.terminal import say

Format = Literal["jsonl", "csv", "parquet", "txt", "openai", "chat", "transformers", "markdown"]

# Each returns what it wrote, in words.
_WRITERS: dict[Format, Callable[[Output, Destination], str]] = {
    "jsonl": export_jsonl,
    "csv": export_csv,
    "parquet": export_parquet,
    "txt": export_txt,
    "openai": export_openai,
    "chat": export_chat,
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
