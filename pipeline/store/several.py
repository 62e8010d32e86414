"""Several outputs of one job as one, such as those of an array job's parts."""

import glob
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, Any

import pyarrow as pa

from pipeline.store import schema
from pipeline.store.id_index import keys_of, merged, repeats
from pipeline.store.manifest import MANIFEST, Manifest
from pipeline.store.output import Folder, Output
from pipeline.store.shelf import name_for
from pipeline.store.snapshot import Snapshot
from stages.core.errors import UsageError
from stages.io.address import is_folder, locate, resolve

_MUST_AGREE = ("prompt", "steps", "generation", "pan_and_scan", "video")


class Several(Output):
    """Its `run.json` is made from theirs. It can be written to only if it was named as the folder that holds them."""

    def __init__(self, outputs: list[Output], folder: str | None) -> None:
        shared = os.path.commonprefix([output.address for output in outputs]).rpartition("/")[0] or "/"
        super().__init__(folder or shared)
        self.outputs = outputs
        self.is_folder = folder is not None

    def info(self, name: str) -> dict[str, Any] | None:
        return super().info(name) if self.is_folder else None

    def holds(self, address: str) -> bool:
        return any(output.holds(address) for output in self.outputs)

    def read(self, name: str) -> bytes | None:
        if name == MANIFEST:
            return _merged(self.outputs).model_dump_json().encode()
        return super().read(name) if self.is_folder else None

    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        if not self.is_folder:
            raise PermissionError("several outputs have no folder of their own")
        return super().writing(name)


def open_outputs(*paths: str) -> Output:
    """Each path is an output, a pattern for some, or a folder of them."""
    found: dict[str, Output] = {}
    for path in paths:
        if (output := Output(path)).exists(MANIFEST):
            found[output.address] = output
            continue
        store, inner = locate(address := resolve(path).rstrip("/"))
        pattern = f"{glob.escape(inner)}/*" if is_folder(store, inner) else inner
        prefix, matches = address[: address.rfind(inner)], sorted(store.glob(f"{pattern}/{MANIFEST}"))
        inside = [Output(prefix + name.rpartition("/")[0]) for name in matches]
        is_lone = len(inside) == 1 and pattern != inner and _shard_of(Manifest.require(inside[0]))[1] == 1
        if not inside or is_lone:
            Manifest.require(output)
        found |= {one.address: one for one in inside}
    outputs = list(found.values())
    if len(outputs) == 1 and (Output(paths[0]).exists(MANIFEST)):
        return outputs[0]
    is_parent = len(paths) == 1 and all(one.address.rpartition("/")[0] == Output(paths[0]).address for one in outputs)
    return Several(outputs, paths[0] if is_parent else None)


def missing_parts(output: Output) -> str | None:
    """In words, if these are some parts of an array job and not all."""
    shards = [_shard_of(Manifest.require(one)) for one in output.outputs] if isinstance(output, Several) else []
    if len(counts := {count for _, count in shards}) != 1:
        return None
    missing = sorted(set(range(count := counts.pop())) - {part for part, _ in shards})
    return f"{len(missing)} of the job's {count} parts are not here, such as {missing[0]}." if missing else None


class Together(Snapshot):
    def __init__(self, several: Several, members: list[Snapshot]) -> None:
        super().__init__(several)
        self.members = members
        shards = [_shard_of(Manifest.require(member)) for member in members]
        if len(set(shards)) < len(shards) or len({count for _, count in shards}) > 1:  # or no id can be in two
            keys = (keys_of(row["id"] for row in self.rows(folder, ["id"])) for folder in schema.OUTCOMES)
            if twice := len(repeats(merged(keys))):
                raise UsageError(f"{twice:,} id(s) are in more than one of these outputs, so they are not one job's")

    def sizes(self, folder: Folder) -> dict[str, int]:
        return {f"{n}:{part}": size for n, one in enumerate(self.members) for part, size in one.sizes(folder).items()}

    def batches(self, part: str, columns: list[str] | None = None, rows: int = 8192) -> Iterator[pa.RecordBatch]:
        number, _, own = part.partition(":")
        return self.members[int(number)].batches(own, columns, rows) if own else super().batches(part, columns, rows)


def _shard_of(manifest: Manifest) -> tuple[int, int]:
    part, count = map(int, (manifest.config["input"].get("shard") or "0/1").split("/"))
    return part, count


def _merged(outputs: list[Output]) -> Manifest:
    first, *_ = manifests = list(map(Manifest.require, outputs))
    for output, other in zip(outputs, manifests, strict=True):
        differing = [key for key in _MUST_AGREE if other.config.get(key) != first.config.get(key)]
        if differing := differing + ["model"] * (other.checkpoint != first.checkpoint):
            raise UsageError(f"{outputs[0]} and {output} differ in {differing[0]}, so they are not one job's")
    inputs = (manifest.config["input"]["path"] for manifest in manifests)
    paths = list(dict.fromkeys(path for own in inputs for path in ([own] if isinstance(own, str) else own)))
    changes = {
        "status": next((one.status for one in manifests if one.status != "finished"), "finished"),
        "run_id": name_for("several", [one.run_id for one in manifests]),
        "config": first.config | {"input": first.config["input"] | {"path": paths, "shard": None}},
        "counts": dict(sum((Counter(one.counts) for one in manifests), Counter())),
        "errors": dict(sum((Counter(one.errors) for one in manifests), Counter())),
    }
    return first.model_copy(update=changes)
