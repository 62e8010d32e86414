"""Gets the bytes of a row's images."""

import asyncio
import hashlib
import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote
from weakref import WeakValueDictionary

from pydantic import Field

from stages.core.cache import SizedCache
from stages.core.errors import RowError, first_line
from stages.core.meter import Meter
from stages.core.record import Media, Record
from stages.core.units import MIB
from stages.io.address import is_web, locate, redact, redact_address, scheme_of
from stages.io.http import LIFTED_BY, WebClient, WebOptions, too_many_bytes
from stages.io.outage import Outage, OutageError
from stages.io.patience import has_waited_within
from stages.io.retry import with_retries

T = TypeVar("T")
_CACHE_BYTES = 64 * MIB
_RECENT_HOSTS = 256
_SHARE_OF_A_STORE = 0.25  # of the recent downloads. One of a crawl's many hosts has less, and is not waited for.


class FetchOptions(WebOptions):
    schemes: list[str] = ["file", "http", "https", "s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf"]  # noqa: RUF012
    concurrency: int = Field(64, ge=1)


class _Download(NamedTuple):
    """All that one fetch depends on, and so its key in the cache."""

    address: str
    stays: bool  # the decoder seeks in a clip or a document where it lies, so its bytes need not travel with each row
    is_video: bool
    confined_to: tuple[str, ...] | None


class _Store:
    def __init__(self, name: str, read: Callable[[_Download], Awaitable[bytes]], minutes: float, meter: Meter) -> None:
        self.canary = _Download("", False, False, None)  # the last that it has served
        self.outage = Outage(name, lambda: read(self.canary), minutes, meter)


class Fetch:
    name = "fetch"

    def __init__(self, options: FetchOptions, meter: Meter, outage_minutes: float = 0) -> None:
        self._outage_minutes = outage_minutes
        self._stores: WeakValueDictionary[str, _Store] = WeakValueDictionary()  # by host
        self._worked: deque[_Store] = deque(maxlen=_RECENT_HOSTS)  # that of each recent download
        self._options = options
        self._meter = meter
        self._web = WebClient(options, options.concurrency, meter.status)
        self._threads = ThreadPoolExecutor(options.concurrency)
        # A file that is larger than the cache has it to itself, so that a large PDF is fetched once for all its pages.
        self._recent: SizedCache[_Download, tuple[bytes | None, str]] = SizedCache(
            _CACHE_BYTES, lambda entry: min(len(entry[0] or b"") + 512, _CACHE_BYTES)
        )
        self._in_flight: dict[_Download, asyncio.Task[tuple[bytes | None, str]]] = {}

    async def __call__(self, record: Record) -> None:
        # Waiting for all makes the error the first image's, whichever failed soonest.
        with self._meter.time(self.name):
            outcomes = await asyncio.gather(*map(self._fill, record.media), return_exceptions=True)
        for outcome in outcomes:
            if outcome is not None:
                raise outcome

    async def close(self) -> None:
        await self._web.close()

    async def _fill(self, picture: Media) -> None:
        if picture.data is not None:
            if len(picture.data) > self._options.max_bytes:
                raise too_many_bytes(self._options.max_bytes)
            picture.sha256 = hashlib.sha256(picture.data).hexdigest()
        elif address := picture.address:
            stays = (picture.is_video or picture.page is not None) and not is_web(address)
            key = _Download(address, stays, picture.is_video, picture.confined_to)
            known = self._recent.get(key)
            if known or key in self._in_flight:
                self._meter.count("fetches_saved")
            else:
                self._in_flight[key] = asyncio.create_task(self._get(key))
            picture.data, picture.sha256 = known or await asyncio.shield(self._in_flight[key])

    async def _get(self, download: _Download) -> tuple[bytes | None, str]:
        result: tuple[bytes | None, str]
        address = download.address
        try:
            self._check(address, download.confined_to)
            if download.stays:
                digest = partial(_digest_of, address, None if download.is_video else self._options.max_bytes)
                attempt = partial(asyncio.get_running_loop().run_in_executor, self._threads, digest)
                result = None, await self._persistently(download, attempt)
            else:
                data = await self._persistently(download, partial(self._read, download))
                result = data, hashlib.sha256(data).hexdigest()
        except RowError as error:
            raise _about(address, error) from None
        finally:
            del self._in_flight[download]
        self._meter.count("fetches")
        self._recent.put(download, result)
        return result

    async def _persistently(self, download: _Download, attempt: Callable[[], Awaitable[T]]) -> T:
        """With retries, and through an outage of a host that serves much of the input."""
        options, address = self._options, download.address
        host = "/".join(address.split("/", 3)[:3]) if "://" in address else ""
        attempts = partial(with_retries, attempt, options.retries, options.backoff, options.max_retry_wait)
        if not host or not self._outage_minutes:
            return await attempts()
        if not (store := self._stores.get(host)):
            probe = partial(self._read, queued=False)  # or it would wait behind every row
            store = self._stores[host] = _Store(redact_address(host), probe, self._outage_minutes, self._meter)
        found = await store.outage.ride_out(attempts, partial(self._is_relied_on, store))
        store.canary = download
        self._worked.append(store)
        return found

    def _is_relied_on(self, store: _Store) -> bool:
        return self._worked.count(store) > _SHARE_OF_A_STORE * len(self._worked)

    def _check(self, address: str, confined_to: tuple[str, ...] | None) -> None:
        """The web client judges the addresses that it connects to."""
        if (scheme := scheme_of(address)) not in self._options.schemes:
            raise RowError("forbidden_address", f"the scheme {scheme} is not in fetch.schemes")
        if self._options.public_only and scheme not in ("http", "https"):
            raise RowError("forbidden_address", "fetch.public_only allows public http and https addresses alone")
        if confined_to is None or is_web(address) or self._options.allow_private:
            return
        if not any(_lies_in(folder, address) for folder in confined_to):
            what = "a local file outside input.image_root" if scheme == "file" else "a file in another store"
            raise RowError("forbidden_address", f"a downloaded table named {what}; {LIFTED_BY}")

    async def _read(self, download: _Download, queued: bool = True) -> bytes:
        if is_web(address := download.address):
            return await self._web.get(address, download.confined_to, queued)
        reading = asyncio.get_running_loop().run_in_executor(self._threads, read_file, address, self._options.max_bytes)
        try:
            while not (await asyncio.wait([reading], timeout=(limit := self._options.timeout)))[0]:
                if not has_waited_within(limit):  # an outage of the store is none of this row's time
                    raise RowError("timeout", f"not read within {limit:g} s (fetch.timeout)", True)
            return reading.result()
        finally:
            reading.cancel()


def _lies_in(folder: str, address: str) -> bool:
    ends = ("/", "@") if scheme_of(folder) == "hf" else ("/",)  # a repository's name may have a revision after it
    return address.startswith(tuple(folder.rstrip("/") + end for end in ends)) and "/../" not in unquote(address)


def _about(address: str, error: RowError) -> RowError:
    return RowError(error.kind, f"{redact_address(address)[:500]}: {redact(error.message)}", error.retryable)


def read_file(address: str, max_bytes: int) -> bytes:
    """A local or fsspec file, whole."""
    with _located(address) as (store, path):
        if store.size(path) > max_bytes:
            raise too_many_bytes(max_bytes)
        return store.cat_file(path)


def _digest_of(address: str, max_bytes: int | None) -> str:
    with _located(address) as (store, path), store.open(path, "rb") as stream:
        if max_bytes and store.size(path) > max_bytes:
            raise too_many_bytes(max_bytes)
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def _located(address: str) -> Iterator[tuple[Any, str]]:
    local = scheme_of(address) == "file"
    try:
        if local and os.path.exists(address) and not os.path.isfile(address):
            raise IsADirectoryError
        yield locate(address)
    except (RowError, OutageError):
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise RowError("not_found", "no such file") from None
    except IsADirectoryError:
        raise RowError("not_found", "not a regular file") from None
    except (PermissionError, ImportError, ValueError) as error:
        raise RowError("unreadable", first_line(error)) from None
    except Exception as error:  # each store's client has errors of its own
        raise RowError("unreadable", first_line(error), retryable=not local) from None
