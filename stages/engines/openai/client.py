"""Sends requests to the server: concurrently, at a limited rate, and with retries."""

import asyncio
import os
import time
from functools import partial
from typing import Any

import aiohttp
from yarl import URL

from stages.core.errors import RowError, UsageError, first_line
from stages.core.meter import Meter
from stages.engines.openai.refusals import refusal_in
from stages.engines.options import EngineOptions, ModelOptions
from stages.io.address import redact, redact_address
from stages.io.guard import LONG_HEADERS
from stages.io.http import retry_after
from stages.io.outage import Outage
from stages.io.retry import with_retries

_BACKOFF, _LONGEST_WAIT = 0.5, 120  # seconds


class RefusedError(RowError):
    field = ""  # of the request, if the server names one


class Client:
    def __init__(self, model: ModelOptions, options: EngineOptions, engines: int, meter: Meter) -> None:
        """The limits are for the whole job, and so shared between its `engines`."""
        base = URL(model.base_url or "")
        self.address = redact_address(str(base))
        self._url = (base / "chat/completions").with_query(base.query)
        self._key_name = model.api_key_env or "OPENAI_API_KEY"
        self._key = os.environ.get(self._key_name, "").strip()
        if (model.api_key_env and not self._key) or not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"model.api_key_env: {self._key_name} holds no usable key where the engine runs")
        self._meter = meter
        self._timeout = options.request_timeout
        self._retries = options.request_retries
        self._slots = asyncio.Semaphore(max(1, options.concurrency // engines))
        self._interval = 60 * engines / options.requests_per_minute if options.requests_per_minute else 0
        self._next_start = 0.0
        self._canary: dict[str, Any] | None = None
        self._outage = Outage(self.address, lambda: self._attempt(self._canary or {}), options.outage_minutes, meter)
        self._no_credit: UsageError | None = None
        self.key_works = False  # once it is known to, a 403 is about one row
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: dict[str, Any], is_trial: bool = False) -> bytes:
        """The trial request is also what tells, later, whether the server is down."""
        attempts = partial(with_retries, partial(self._attempt, body), self._retries, _BACKOFF, _LONGEST_WAIT)
        if is_trial:
            self._canary = body
            return await attempts()
        return await self._outage.ride_out(attempts, lambda: self._canary is not None)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _attempt(self, body: dict[str, Any]) -> bytes:
        self._meter.count("requests")
        self._meter.count("requests_queued", self._slots.locked() or self._next_start > time.monotonic())
        async with self._slots:
            start = max(self._next_start, now := time.monotonic())
            self._next_start = start + self._interval
            await asyncio.sleep(start - now)
            if self._no_credit:
                raise self._no_credit
            try:
                async with self._open().post(self._url, json=body, allow_redirects=False) as response:
                    content = await response.read()
            except TimeoutError:
                raise RowError(
                    "timeout", f"no answer in {self._timeout:g} s (resources.request_timeout)", True
                ) from None
            except (aiohttp.ClientError, OSError) as error:
                raise RowError("connection", self.scrubbed(first_line(error)), retryable=True) from None
        if not (refusal := refusal_in(response.status, content)):
            return content
        status, reason = refusal.status, self.scrubbed(refusal.message or response.reason or "")
        if status == 402:
            self._no_credit = UsageError(
                f"{self.address} has no credit or quota left; finished rows are kept: {reason}"
            )
            raise self._no_credit
        if status == 401 or (status == 403 and not self.key_works):
            raise UsageError(f"{self.address} refuses the key in {self._key_name}: HTTP {status} {reason}")
        if status in (404, 405) or status < 400:
            raise UsageError(f"check model.name and model.base_url: {self.address} answers HTTP {status} {reason}")
        refused = RefusedError(
            f"http_{status}", f"HTTP {status} {reason}", status in (408, 409, 425, 429) or status >= 500
        )
        refused.retry_after, refused.field = retry_after(response), refusal.field
        raise refused

    def scrubbed(self, text: str) -> str:
        """A server's message on one line, without the API key, which it may quote back."""
        return " ".join(redact(text.replace(self._key, "***") if self._key else text)[:400].split())

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                headers={"Authorization": f"Bearer {self._key}"} if self._key and not self._url.user else {},
                timeout=aiohttp.ClientTimeout(total=self._timeout),
                trust_env=True,
                **LONG_HEADERS,
            )
        return self._session
