"""S3, GCS and Azure behind one file system, through which every request to them goes, and waits out an outage."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from stages.core.units import MIB
from stages.io.patience import Watch, in_force

T = TypeVar("T")
# By scheme, the extra that installs its client.
EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_BLOCK_BYTES = 16 * MIB
_VERSION_FIELDS = ("size", "ETag", "etag", "generation")


class ObjectStore(AbstractFileSystem):
    """A read is made again by itself. A change is made once, since `ride_out`'s caller may have to look first."""

    cachable = False

    def __init__(self, client: Any, scheme: str) -> None:
        super().__init__()
        self._client, self._scheme = client, scheme
        self._service = EXTRAS[scheme], getattr(client, "account_name", None)  # which goes down as one
        self._known = ""  # a path that it has answered for: the credentials may not be good for the whole bucket

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return self._read("info", path)

    def ls(self, path: str, detail: bool = True, **_: Any) -> Any:
        return self._read("ls", path, detail=detail)

    def find(self, path: str, **options: Any) -> Any:
        return self._read("find", path, **options)

    def glob(self, path: str, **options: Any) -> Any:
        return self._read("glob", path, **options)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        return self._read("cat_file", path, start=start, end=end)

    def _open(self, path: str, mode: str = "rb", cache_type: str = "readahead", **_: Any) -> "_Object":
        if mode != "rb":
            raise ValueError("an object is written whole, by stages.io.atomic")
        return _Object(self, path, mode, _BLOCK_BYTES, cache_type=cache_type)

    def put_file(self, local: str, path: str, **_: Any) -> None:
        self._once(path, partial(self._coroutine("put_file"), local, path))

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **_: Any) -> None:
        self._once(path, partial(self._coroutine("pipe_file"), path, value, mode=mode))

    def cp_file(self, source: str, path: str, **_: Any) -> None:
        self._once(path, partial(self._coroutine("cp_file"), source, path))

    def rm_file(self, path: str) -> None:
        self._once(path, partial(self._coroutine("rm_file"), path))

    def ride_out(self, path: str, attempt: Callable[[], T], is_read: bool = False) -> T:
        return watch.ride_out(attempt, is_read) if (watch := self._watch(path)) else attempt()

    def _read(self, method: str, path: str, **options: Any) -> Any:
        found = self.ride_out(path, partial(self._once, path, partial(self._coroutine(method), path, **options)), True)
        self._known = path if method == "info" else self._known
        return found

    def _coroutine(self, method: str) -> Any:
        """fsspec's asynchronous form, which unlike the other can be cancelled."""
        return getattr(self._client, f"_{method}")

    def _once(self, path: str, request: Callable[[], Any]) -> Any:
        if watch := self._watch(path):
            return watch.once(request)
        future = asyncio.run_coroutine_threadsafe(request(), self._client.loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _watch(self, path: str) -> Watch | None:
        if not (patience := in_force()):
            return None
        if self._service not in patience.watches:
            bucket, info = path.partition("/")[0], self._coroutine("info")
            name, loop = f"{self._scheme}://{bucket}", self._client.loop
            patience.watches.setdefault(self._service, Watch(patience, name, loop, lambda: info(self._known or bucket)))
        return patience.watches[self._service]


class _Object(AbstractBufferedFile):
    """Read in ranges, so that after an outage it goes on where it was."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        if start >= (end := min(end, self.size)):
            return b""
        content = self.fs.cat_file(self.path, start, end)
        # A newer object's range must not join the old one's. An output's parts, read with no cache, never change.
        now = self.fs.info(self.path) if self.cache.name != "none" and end - start < self.size else self.details
        if any(now.get(name) != self.details.get(name) for name in _VERSION_FIELDS):
            raise OSError("it changed while it was being read")
        return content
