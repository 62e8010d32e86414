"""Downloads over HTTP, politely, within limits, and from permitted addresses alone."""

import asyncio
import contextlib
import time
from email.utils import parsedate_to_datetime
from functools import partial
from urllib.parse import quote, urljoin

import aiohttp
from cachetools import LRUCache
from pydantic import Field
from yarl import URL

from stages.core.errors import RowError, first_line
from stages.core.meter import Status
from stages.core.options import Options
from stages.core.units import MIB
from stages.io.address import is_web
from stages.io.connections import Connections
from stages.io.guard import LONG_HEADERS, ROUTE, GuardedConnector, Route, host_of

_AGENT = "panscan"
_MAX_REDIRECTS = 10
_HUNG_ADDRESSES = 4096
_PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504}
LIFTED_BY = "if you trust it, set fetch.allow_private=true"


class WebOptions(Options):
    timeout: float = Field(60, gt=0)
    retries: int = Field(3, ge=0)
    backoff: float = Field(0.5, ge=0)
    max_retry_wait: float = Field(30, ge=0)
    max_bytes: int = Field(512 * MIB, ge=1)
    per_host: int = Field(16, ge=1)
    user_agent: str = Field(f"Mozilla/5.0 (compatible; {_AGENT})", pattern=r"^[ -~]+$")
    respect_noai: bool = True
    public_only: bool = False
    allow_private: bool = False

    def route(self, confined_to: tuple[str, ...] | None) -> Route:
        """For an image's download. See `Media.confined_to`."""
        if self.public_only:
            return Route("fetch.public_only is set")
        if self.allow_private:
            return Route()
        redirected = f"a public one redirected to it; {LIFTED_BY}"
        if confined_to is None:
            return Route(rule_once_public=redirected)
        own_hosts = tuple(map(host_of, filter(is_web, confined_to)))
        return Route(f"a downloaded table named it; {LIFTED_BY}", own_hosts, redirected)


class StatusError(RowError):
    @classmethod
    def of(cls, response: aiohttp.ClientResponse, reason: str | None, retryable: bool) -> "StatusError":
        error = cls(f"http_{response.status}", f"HTTP {response.status} {reason}", retryable)
        error.retry_after = retry_after(response)
        return error


def retry_after(response: aiohttp.ClientResponse) -> float:
    return _seconds_until(response.headers.get("Retry-After", ""))


def too_many_bytes(limit: int) -> RowError:
    return RowError("too_large", f"the image has over {limit:,} bytes (fetch.max_bytes)")


class WebClient:
    def __init__(self, options: WebOptions, concurrency: int, status: Status) -> None:
        self._options = options
        self._session: aiohttp.ClientSession | None = None
        self._connections = Connections(concurrency, options.per_host, status)
        self._hung: LRUCache[str, None] = LRUCache(_HUNG_ADDRESSES)

    async def get(self, address: str, confined_to: tuple[str, ...] | None = None, queued: bool = True) -> bytes:
        """One attempt. Its deadline covers the redirects and the body, and not the wait for a free connection."""
        left, cookies = self._options.timeout, aiohttp.CookieJar(unsafe=True, quote_cookie=False)  # for this one alone
        ROUTE.set(self._options.route(confined_to))
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                url = _exact_url(address)
                turn = self._connections.to(f"{url.host}:{url.port}", address in self._hung)
                cookie = "; ".join(f"{name}={one.coded_value}" for name, one in cookies.filter_cookies(url).items())
                request = partial(self._open().get, url, headers={"Cookie": cookie} if cookie else None)
                async with turn if queued else contextlib.nullcontext(lambda: None) as answered:
                    start = time.monotonic()
                    async with asyncio.timeout(left), request(allow_redirects=False) as response:
                        answered()
                        if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                            return await self._body(response)
                        cookies.update_cookies(response.cookies, url)
                        address = urljoin(str(url), response.headers["Location"])
                    left -= time.monotonic() - start
        except TimeoutError:
            self._hung[address] = None
            raise RowError("timeout", f"not fetched within {self._options.timeout:g} s (fetch.timeout)", True) from None
        except aiohttp.ClientSSLError as error:
            raise RowError("tls", first_line(error)) from None
        except ValueError:
            raise RowError("bad_url", "not a valid URL") from None
        except (aiohttp.ClientError, OSError) as error:
            raise RowError("connection", first_line(error), retryable=True) from None
        raise RowError("redirects", f"over {_MAX_REDIRECTS} redirects")

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=GuardedConnector(),
                headers={"User-Agent": self._options.user_agent, "Accept": "image/*,*/*;q=0.8"},
                timeout=aiohttp.ClientTimeout(total=None),
                cookie_jar=aiohttp.DummyCookieJar(),
                trust_env=not self._options.public_only,  # a proxy would look names up out of the guard's sight
                **LONG_HEADERS,
            )
        return self._session

    async def _body(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise StatusError.of(response, response.reason, response.status in _PASSING_STATUSES)
        if self._options.respect_noai and any(map(_opts_out, response.headers.getall("X-Robots-Tag", []))):
            raise RowError("opted_out", "its X-Robots-Tag header forbids use by AI (fetch.respect_noai)")
        limit = self._options.max_bytes
        if (response.content_length or 0) > limit:
            raise too_many_bytes(limit)
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > limit:
                raise too_many_bytes(limit)
        return bytes(body)


def _exact_url(address: str) -> URL:
    """Escapes what must be, and keeps the escapes that are there: a signature covers their spelling."""
    origin = URL(address)
    if origin.scheme not in ("http", "https"):
        raise RowError("forbidden_address", f"redirected to the scheme {origin.scheme}")
    url = URL(quote(address, safe="%/:?#[]@!$&'()*+,;=~"), encoded=True)
    return url if address.isascii() else url.with_host(origin.host or "")


def _opts_out(header: str) -> bool:
    agent, colon, rules = header.lower().partition(":")
    if not colon or "," in agent or agent.strip() == "unavailable_after" or agent.strip().startswith("max-"):
        agent, rules = _AGENT, header.lower()
    return agent.strip() == _AGENT and any(rule.strip() in ("noai", "noimageai") for rule in rules.split(","))


def _seconds_until(retry_after: str) -> float:
    try:
        return (
            float(retry_after)
            if retry_after.isdigit()
            else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    except ValueError:
        return 0
