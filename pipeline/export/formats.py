"""The export formats, by name."""

import os
from collections.abc import Callable
from typing import NamedTuple

from pipeline.export.batch_results import export_openai
from pipeline.export.captions import export_txt
from pipeline.export.chats import export_transformers
from pipeline.export.dataset import export_dataset
from pipeline.export.destination import Destination
from pipeline.export.flat import export_csv, export_jsonl, export_parquet
from pipeline.export.markdown import export_markdown
from pipeline.export.training import export_chat
from pipeline.export.webdataset import export_webdataset
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.reading import consistently
from pipeline.store.several import Several
from pipeline.terminal import say
from stages.core.errors import UsageError
from stages.io.address import redact_address, without_query


class ExportFormat(NamedTuple):
    write: Callable[[Output, Destination], str]  # returns what it wrote, in words
    endings: tuple[str, ...] = ()  # of a destination that needs no --format
    takes_steps: bool = False  # a job's steps as one
    takes_template: bool = False


FORMATS = {
    "jsonl": ExportFormat(export_jsonl, (".jsonl", ".ndjson"), takes_steps=True),
    "csv": ExportFormat(export_csv, (".csv",), takes_steps=True),
    "parquet": ExportFormat(export_parquet, (".parquet",), takes_steps=True),
    "txt": ExportFormat(export_txt, takes_steps=True, takes_template=True),
    "webdataset": ExportFormat(export_webdataset, takes_steps=True, takes_template=True),
    "datasets": ExportFormat(export_dataset, takes_steps=True),
    "openai": ExportFormat(export_openai),
    "chat": ExportFormat(export_chat),
    "transformers": ExportFormat(export_transformers),
    "markdown": ExportFormat(export_markdown),
}


def format_of(destination: str) -> str:
    ending = os.path.splitext(without_query(destination))[1].lower()
    if kind := next((name for name, entry in FORMATS.items() if ending in entry.endings), None):
        return kind
    raise UsageError(
        f"cannot tell the format of {redact_address(destination)}: end it in .jsonl, .csv or .parquet, "
        f"or pass --format ({', '.join(FORMATS)})"
    )


def export(output: Output, destination: Destination, kind: str) -> None:
    destination.check_apart_from(output)
    if (steps := Manifest.require(output).steps) and not FORMATS[kind].takes_steps:
        raise UsageError(
            f"the {kind} format holds one conversation for each row: export a step, as {output}/{steps[-1]}"
        )
    if destination.template and not FORMATS[kind].takes_template:
        raise UsageError(f"--template makes captions, which the {kind} format does not hold")
    written, manifest = consistently(
        [output], lambda rows: (FORMATS[kind].write(rows, destination), Manifest.require(rows))
    )
    say(f"Wrote {written} to {destination}.")
    for note in destination.notes:
        say(note)
    if failed := manifest.counts.get("failed"):
        between = "*/" * (bool(steps) + isinstance(output, Several))
        say(f"{failed:,} row(s) have no result: see {output}/{between}errors.")
    if manifest.status != "finished":
        say(f"The last run is not finished: its status is {manifest.status}.")
