"""The export formats, by name."""

import os
from collections.abc import Callable
from typing import Literal

from pipeline.export.batch_results import export_openai
from pipeline.export.captions import export_txt
from pipeline.export.chats import export_transformers
from pipeline.export.destination import Destination
from pipeline.export.flat import export_csv, export_jsonl, export_parquet
from pipeline.export.markdown import export_markdown
from pipeline.export.training import export_chat
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.snapshot import consistently
from pipeline.terminal import say
from stages.core.errors import UsageError
from stages.io.address import redact_address, without_query

Format = Literal["jsonl", "csv", "parquet", "txt", "openai", "chat", "transformers", "markdown"]
_BY_ENDING: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".parquet": "parquet"}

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


def format_of(destination: str) -> Format:
    if kind := _BY_ENDING.get(os.path.splitext(without_query(destination))[1].lower()):
        return kind
    raise UsageError(
        f"cannot tell the format of {redact_address(destination)}: end it in .jsonl, .csv or .parquet, "
        f"or pass --format ({', '.join(_WRITERS)})"
    )


def export(output: Output, destination: Destination, kind: Format) -> None:
    destination.check_apart_from(output)
    written, manifest = consistently([output], lambda rows: (_WRITERS[kind](rows, destination), Manifest.require(rows)))
    say(f"Wrote {written} to {destination}.")
    for note in destination.notes:
        say(note)
    if failed := manifest.counts.get("failed"):
        say(f"{failed:,} row(s) have no result: see {output}/errors.")
    if manifest.status != "finished":
        say(f"The last run is not finished: its status is {manifest.status}.")
