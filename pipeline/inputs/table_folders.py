"""Folders whose files make one table: hive partitions, Delta tables, and what `datasets` saves."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from pipeline.inputs.row import File
from stages.core.errors import UsageError, first_line
from stages.io.address import is_folder, locate, redact, redact_address, resolve, scheme_of

_PARTITION = re.compile(r"([^\W\d][\w.%-]*)=(.*)", re.DOTALL)
_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_DELTA_LOG = "/_delta_log/"


def partition_of(address: str, name: str) -> tuple[tuple[str, Any], ...]:
    """From the `key=value` folders inside the input, and from those that lead straight down to it."""
    if "=" not in address:
        return ()
    inside, above = name.split("/")[:-1], address.removesuffix(name).split("/")[:-1]
    while above and _PARTITION.fullmatch(above[-1]):
        inside.insert(0, above.pop())
    pairs = ((unquote(match[1]), unquote(match[2])) for step in inside if (match := _PARTITION.fullmatch(step)))
    return tuple(
        (k, None if text == _NULL else int(text) if _WHOLE_NUMBER.fullmatch(text) else text) for k, text in pairs
    )


def live_files(root: str, files: dict[str, File]) -> dict[str, File]:
    """Of the files found under `root`, by address: without what their tables have deleted or keep for themselves."""
    top = root
    while _PARTITION.fullmatch(top.rpartition("/")[2]):
        top = top.rpartition("/")[0]
    store, path = locate(top)
    if is_folder(store, f"{path}/.hoodie") or any(re.search(r"/metadata/[^/]*\.metadata\.json$", one) for one in files):
        raise UsageError(
            f"input.path: {redact_address(root)} is a Hudi or Iceberg table, whose files hold deleted rows too; "
            "export it to parquet"
        )
    deltas = {address.partition(_DELTA_LOG)[0] for address in files if _DELTA_LOG in address}
    for table in deltas | ({top} if is_folder(store, path + _DELTA_LOG) else set()):
        live = dict(_delta_files(table))
        if root == table and (lost := live.keys() - files.keys()) and deltas:
            raise UsageError(f"input.path: the Delta table lacks its file {redact_address(min(lost))}")
        files = {
            address: replace(file, **live[address]) if address in live else file
            for address, file in files.items()
            if address in live or not address.startswith(f"{table}/")
        }
    for state in [address for address in files if address.endswith("/state.json")]:
        files = _as_saved(state, files)
    return files


def parts_of_output(root: str, files: dict[str, File]) -> list[str] | None:
    """The results and errors of the folder, if it is a run's output, or holds nothing but some."""
    if f"{root}/run.json" not in files:
        inside = {
            f"{root}/{address[len(root) + 1 :].partition('/')[0]}"
            for address in files
            if "/" in address[len(root) + 1 :]
        }
        if not inside or any(f"{folder}/run.json" not in files for folder in inside):
            return None
        found = [parts_of_output(folder, files) for folder in sorted(inside)]
        loose = [address for address in files if address.rpartition("/")[0] == root]
        if None in found or any(not address.endswith(("scores.parquet", ".json", ".html")) for address in loose):
            return None
        return [part for parts in found for part in parts or ()]
    try:
        with files[f"{root}/run.json"].open() as stream:
            manifest = json.load(stream)
        status, steps = manifest["status"], [step["name"] for step in manifest["config"].get("steps") or []]
    except (KeyError, ValueError, TypeError, AttributeError):
        return None
    if steps:
        raise UsageError(f"input.path: give one step's folder, such as {redact_address(root)}/{steps[-1]}")
    if status != "finished":
        raise UsageError(f"input.path: the run in {redact_address(root)} is {status}; run it to its end first")
    return [one for one in files if one.startswith((f"{root}/data/", f"{root}/errors/")) and one.endswith(".parquet")]


def _delta_files(table: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each live file's address, with its partition and its deleted rows."""
    name = f"input.path: {redact_address(table)} is a Delta table"
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise UsageError(f"{name}: install panscan's `delta` extra") from None
    try:
        delta = DeltaTable(table)
        if delta.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise UsageError(f"{name} with column mapping, which panscan does not read; export it to parquet")
        deleted = {
            unquote(row["filepath"]).rpartition("/")[2]: np.packbits(~np.array(row["selection_vector"]), None, "little")
            for batch in pa.RecordBatchReader.from_stream(delta.deletion_vectors())
            for row in batch.to_pylist()
        }
        actions = pa.table(delta.get_add_actions(flatten=True))
    except (DeltaError, OSError) as error:
        raise UsageError(f"{name} that cannot be read: {redact(first_line(error))}") from None
    keys = delta.metadata().partition_columns
    for action in actions.select(["path", *(f"partition.{key}" for key in keys)]).to_pylist():
        path = unquote(action["path"])
        if scheme_of(path) != "file" or path.startswith(("/", "file:")):
            raise UsageError(f"{name} whose files lie outside it, as a shallow clone's do; export it to parquet")
        partition = tuple((key, action[f"partition.{key}"]) for key in keys)
        yield (
            resolve(f"./{path}", table),
            {"partition": partition, "deleted": bytes(deleted.get(path.rpartition("/")[2], b""))},
        )


def _as_saved(state: str, files: dict[str, File]) -> dict[str, File]:
    """Beside its shards, a `save_to_disk` folder gathers the results of later `map` calls."""
    folder = state.removesuffix("state.json")
    try:
        with files[state].open() as stream:
            shards = {folder + shard["filename"] for shard in json.load(stream)["_data_files"]}
    except (ValueError, KeyError, TypeError):  # someone else's file of that name
        return files
    if lost := shards - files.keys():
        raise UsageError(f"input.path: the saved dataset lacks its shard {redact_address(min(lost))}")
    splits = folder[:-1].rpartition("/")[0] + "/dataset_dict.json"
    return {a: file for a, file in files.items() if a in shards or (not a.startswith(folder) and a != splits)}
