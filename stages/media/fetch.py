"""Gets the bytes of a row's images."""

import asyncio
import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydantic import Field

from stages.core.cache import SizedCache
from stages.core.errors import RowError, first_line
from stages.core.meter import Meter
from stages.core.record import Picture, Record
from stages.core.units import MIB
from stages.io.address import is_web, locate, redact, redact_address, scheme_of
from stages.io.http import WebClient, WebOptions, too_many_bytes
from stages.io.retry import with_retries

_CACHE_BYTES = 64 * MIB


class FetchOptions(WebOptions):
    schemes: list[str] = ["file", "http", "https", "s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf"]  # noqa: RUF012
    concurrency: int = Field(64, ge=1)


class Fetch:
    name = "fetch"

    def __init__(self, options: FetchOptions, meter: Meter) -> None:
        self._options = options
        self._meter = meter
        self._web = WebClient(options, options.concurrency)
        self._threads = ThreadPoolExecutor(options.concurrency)
        # A file that is larger than the cache has it to itself, so that a large PDF is fetched once for all its pages.
        self._recent: SizedCache[str, tuple[bytes, str]] = SizedCache(
            _CACHE_BYTES, lambda entry: min(len(entry[0]) + 512, _CACHE_BYTES)
        )
        self._in_flight: dict[str, asyncio.Task[tuple[bytes, str]]] = {}

    async def __call__(self, record: Record) -> None:
        # Waiting for all makes the error the first image's, whichever failed soonest.
        with self._meter.time(self.name):
            outcomes = await asyncio.gather(*map(self._fill, record.media), return_exceptions=True)
        for outcome in outcomes:
            if outcome is not None:
                raise outcome

    async def close(self) -> None:
        await self._web.close()

    async def _fill(self, picture: Picture) -> None:
        if picture.data is not None:
            if len(picture.data) > self._options.max_bytes:
                raise too_many_bytes(self._options.max_bytes)
            picture.sha256 = hashlib.sha256(picture.data).hexdigest()
        elif picture.is_video and picture.address and not is_web(picture.address):
            picture.sha256 = await self._digest(picture.address)  # the decoder seeks in it where it lies
        elif address := picture.address:
            known = self._recent.get(address)
            if known or address in self._in_flight:
                self._meter.count("fetches_saved")
            else:
                self._in_flight[address] = asyncio.create_task(self._get(address))
            picture.data, picture.sha256 = known or await self._in_flight[address]

    async def _get(self, address: str) -> tuple[bytes, str]:
        try:
            self._check_scheme(scheme_of(address))
            read, options = self._web.get if is_web(address) else self._read, self._options
            data = await with_retries(lambda: read(address), options.retries, options.backoff, options.max_retry_wait)
        except RowError as error:
            raise _about(address, error) from None
        finally:
            del self._in_flight[address]
        self._meter.count("fetches")
        result = data, hashlib.sha256(data).hexdigest()
        self._recent.put(address, result)
        return result

    async def _digest(self, address: str) -> str:
        loop, options = asyncio.get_running_loop(), self._options
        try:
            self._check_scheme(scheme_of(address))
            attempt = partial(loop.run_in_executor, self._threads, _digest_of, address)
            return await with_retries(attempt, options.retries, options.backoff, options.max_retry_wait)
        except RowError as error:
            raise _about(address, error) from None

    def _check_scheme(self, scheme: str) -> None:
        if scheme not in self._options.schemes:
            raise RowError("forbidden_address", f"the scheme {scheme} is not in fetch.schemes")
        if self._options.public_only and scheme not in ("http", "https"):
            raise RowError("forbidden_address", "fetch.public_only allows public http and https addresses alone")

    async def _read(self, address: str) -> bytes:
        reading = asyncio.get_running_loop().run_in_executor(self._threads, read_file, address, self._options.max_bytes)
        try:
            return await asyncio.wait_for(reading, self._options.timeout)
        except TimeoutError:
            raise RowError("timeout", f"not read within {self._options.timeout:g} s (fetch.timeout)", True) from None


def _about(address: str, error: RowError) -> RowError:
    return RowError(error.kind, f"{redact_address(address)[:500]}: {redact(error.message)}", error.retryable)


def read_file(address: str, max_bytes: int) -> bytes:
    """A local or fsspec file, whole."""
    with _located(address) as (store, path):
        if store.size(path) > max_bytes:
            raise too_many_bytes(max_bytes)
        return store.cat_file(path)


def _digest_of(address: str) -> str:
    with _located(address) as (store, path), store.open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def _located(address: str) -> Iterator[tuple[Any, str]]:
    local = scheme_of(address) == "file"
    try:
        if local and os.path.exists(address) and not os.path.isfile(address):
            raise IsADirectoryError
        yield locate(address)
    except RowError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise RowError("not_found", "no such file") from None
    except IsADirectoryError:
        raise RowError("not_found", "not a regular file") from None
    except (PermissionError, ImportError, ValueError) as error:
        raise RowError("unreadable", first_line(error)) from None
    except Exception as error:  # each store's client has errors of its own
        raise RowError("unreadable", first_line(error), retryable=not local) from None
