"""One consistent set of rows for a reader, while a job may write. It takes no lock, and needs no right to write."""

import errno
import resource
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import pyarrow as pa

from pipeline.errors import IncompleteError
from pipeline.store import schema
from pipeline.store.id_index import Index, keys_of
from pipeline.store.journal import Merge, Replacement
from pipeline.store.manifest import MANIFEST, Manifest, record_of
from pipeline.store.output import ROW_SCORES, SCORES, Folder, Output, is_part
from pipeline.store.ownership import check_parts
from pipeline.store.replacement import keys_in

_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "ino")


class ChangedError(Exception):
    """A file is no longer as it was listed."""


class Snapshot(Output):
    """The folder as it will be once the changes in its journal are complete."""

    def __init__(self, output: Output) -> None:
        super().__init__(output.address)
        self.source = output  # as it is now, and to write through
        self.members: list[Snapshot] = []  # that its rows come from, if it has none of its own
        self._pinned: dict[str, IO[bytes]] = {}
        self._superseded = Index()
        self._older: set[str] = set()
        self._texts = _texts(output)
        # A listing is not atomic. If no file changed from before it to after it, it can lack only the newest parts.
        before, self._files, after = (_files(output) for _ in range(3))
        if not _kept(before, self._files) or not _kept(self._files, after) or self._texts != _texts(output):
            raise ChangedError
        Manifest.require(self)
        check_parts(output)
        for target, sources in merge.groups.items() if (merge := Merge.load(self)) else ():
            self._hide(sources if target in self._files else [])
        if note := Replacement.load(self):
            old, new = note.split([name for name in self._files if name != ROW_SCORES])
            if not note.overwrite:
                self._superseded = keys_in(self, new)
                self._older = {part for part in old if part.startswith("data/")}
            elif any(part.startswith("data/") for part in new):
                self._hide([*old, ROW_SCORES])
                self._texts |= {MANIFEST: output.read(record_of(note.run_id)), SCORES: None}
            else:
                self._hide(new)

    def pin(self, stack: ExitStack, copy: bool) -> None:
        """Holds every file open, or a temporary copy of it."""
        for member in self.members:
            member.pin(stack, copy)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # over the system's own limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + len(self._files), hard), hard))
        for name in self._files:
            try:
                if copy:
                    pinned: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                    with self.reading(name) as stream:
                        shutil.copyfileobj(stream, pinned)
                else:
                    pinned = stack.enter_context(super().reading(name))
                self._check(name)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENOSPC):
                    raise IncompleteError(f"cannot keep {self} still beside its job: {error.strerror}") from None
                self._check(name)
                raise
            self._pinned[name] = pinned

    def read(self, name: str) -> bytes | None:
        return self._texts[name] if name in self._texts else super().read(name)

    def exists(self, name: str) -> bool:
        return name in self._files if name == ROW_SCORES else super().exists(name)

    def sizes(self, folder: Folder) -> dict[str, int]:
        return {name: info["size"] for name, info in self._files.items() if name.startswith(f"{folder}/")}

    @contextmanager
    def reading(self, name: str) -> Iterator[IO[bytes]]:
        try:
            if name in self._pinned:
                yield self._pinned[name]
                return
            with super().reading(name) as stream:
                self._check(name)
                yield stream
        except Exception:  # each store has its own way to say that an object has gone or changed
            self._check(name)
            raise

    def batches(self, part: str, columns: list[str] | None = None, rows: int = 8192) -> Iterator[pa.RecordBatch]:
        if part not in self._older:
            yield from super().batches(part, columns, rows)
            return
        for batch in super().batches(part, columns and list(dict.fromkeys([*columns, "id"])), rows):
            kept = batch.filter(~self._superseded.find(keys_of(batch["id"].to_pylist()))[0])
            yield kept if not columns or "id" in columns else kept.drop_columns("id")

    def _check(self, name: str) -> None:
        if not _same(self._files[name], self.info(name)):
            raise ChangedError(f"{self}/{name}")

    def _hide(self, names: list[str]) -> None:
        for name in names:
            self._files.pop(name, None)


def _texts(output: Output) -> dict[str, bytes | None]:
    return {name: output.read(name) for name in (MANIFEST, SCORES, Merge.NAME, Replacement.NAME)}


def _files(output: Output) -> dict[str, dict[str, Any]]:
    listed = {f"{folder}/{name}": info for folder in schema.COLUMNS for name, info in output.listing(folder).items()}
    # A listing describes a link itself, and `info` the file that it leads to.
    files = {name: output.info(name) if info.get("islink") else info for name, info in listed.items() if is_part(name)}
    return {name: info for name, info in (files | {ROW_SCORES: output.info(ROW_SCORES)}).items() if info}


def _kept(earlier: dict[str, dict[str, Any]], later: dict[str, dict[str, Any]]) -> bool:
    return all(_same(info, later.get(name)) for name, info in earlier.items())


def _same(then: dict[str, Any], now: dict[str, Any] | None) -> bool:
    return now is not None and all(
        str(then[key]).strip('"') == str(now[key]).strip('"') for key in _VERSION_FIELDS if key in then and key in now
    )
