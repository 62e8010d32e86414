"""A folder that `datasets.load_dataset` opens, and that can go to the hub: parquet with the images, and a card."""

import json
import os
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import yaml

from pipeline.export.chats import without_examples
from pipeline.export.destination import Destination
from pipeline.export.embedding import COLUMNS, Embedding
from pipeline.export.markdown_text import fenced
from pipeline.export.table import Table, fitted
from pipeline.store import schema
from pipeline.store.manifest import Manifest, outdated_note
from pipeline.store.output import Output
from pipeline.store.row_groups import write_rows
from stages.io.address import redact

_SHARD_ROWS = 5000
_IMAGE = {"_type": "Image"}
_HEADER = {"configs": [{"config_name": "default", "data_files": [{"split": "train", "path": "data/train-*"}]}]}


def export_dataset(output: Output, destination: Destination) -> str:
    manifest, count = Manifest.require(output), 0
    destination.check_free("README.md")
    table, embed = Table(output, typed=True), Embedding(manifest)
    one_each = all(len(row["images"] or ()) <= 1 for row in table)
    images = schema.DATA.field("images").type
    name, kind = ("image", images.value_type) if one_each else ("images", images)
    feature = _IMAGE if one_each else {"_type": "Sequence", "feature": _IMAGE}
    known = (
        field.with_type(pa.string()) if "map<" in str(field.type) else field for field in table.schema()
    )  # as JSON
    fields = [field for field in known if field.name not in (name, "images", "messages", "error", "skipped")]
    columns = pa.schema(
        [pa.field(name, kind), *fields], {"huggingface": json.dumps({"info": {"features": {name: feature}}})}
    )

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal count
        for row, found in embed(without_examples(row, manifest) for row in output.rows("data", COLUMNS)):
            cells, count = [{"bytes": data, "path": None} for data in found], count + 1
            yield table.row(row["id"]) | {name: next(iter(cells), None) if one_each else cells}

    def write(stream: IO[bytes], some: Iterator[dict[str, Any]]) -> None:
        write_rows(stream, fitted(islice(some, _SHARD_ROWS), columns), columns)

    destination.write_shards("data/train-{:05}.parquet", rows(), write)
    with destination.file("README.md") as stream:
        stream.write(_card(manifest, count).encode())
    embed.check(written := f"{count:,} row(s) and a card")
    return written


def _card(manifest: Manifest, rows: int) -> str:
    """Without the paths and servers of the machine that it was made on."""
    config = manifest.config
    made_with: dict[str, Any] = {
        "model": _public(config["model"]) | {"revision": manifest.model_commit or config["model"]["revision"]}
    }
    made_with |= {name: config.get(name) for name in ("filter", "generation", "steps" if manifest.steps else "prompt")}
    if manifest.steps:
        made_with["steps"] = [step | {"model": _public(step["model"])} for step in config["steps"]]
    made_with |= {"redone_with": manifest.redone_with}
    settings = redact(yaml.safe_dump(_set_only(made_with), sort_keys=False, allow_unicode=True, width=120))
    outdated = f"\n{outdated_note(count)}\n" if (count := manifest.counts.get("outdated")) else ""
    return (
        f"---\n{yaml.safe_dump(_HEADER | {'tags': ['synthetic']})}---\n\n# Model-labelled images\n\n"
        f"{rows:,} row(s), made by panscan on {manifest.timings['started'][:10]}. "
        f"The replies are a model's, under these settings:\n\n{fenced('yaml', settings)}\n{outdated}"
    )


def _public(model: str | dict[str, Any]) -> dict[str, Any]:
    given = {"name": model} if isinstance(model, str) else model
    names = {key: os.path.basename(given[key]) for key in ("name", "adapter") if os.path.isabs(given.get(key) or "")}
    return {key: value for key, value in (given | names).items() if key not in ("base_url", "api_key_env")}


def _set_only(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _set_only(item) for key, item in value.items() if item not in (None, {}, [])}
    return list(map(_set_only, value)) if isinstance(value, list) else value
