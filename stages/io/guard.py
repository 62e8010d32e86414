"""Keeps downloads from reaching inward: each connection is judged by the very address that it goes to."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
from yarl import URL

from stages.core.errors import RowError

LONG_HEADERS: dict[str, Any] = {"max_line_size": 2**18, "max_field_size": 2**18}  # as browsers allow; aiohttp has 8 kB
# Cloud metadata services that lie outside the link-local ranges: AWS over IPv6, and Alibaba.
_METADATA = {ipaddress.ip_address("fd00:ec2::254"), ipaddress.ip_address("100.100.100.200")}


@dataclass
class Route:
    """One download, through all of its redirects. A rule is given as the reason to refuse a private address."""

    rule: str = ""
    own_hosts: tuple[str, ...] = ()  # that the rule does not hold for
    rule_once_public: str = ""  # takes its place after a public address has answered, for every host

    def check(self, host: str, ip: str) -> None:
        address = _parsed(ip)
        if address.is_link_local or address in _METADATA:
            raise RowError("forbidden_address", f"{address} is a link-local or cloud metadata address")
        if self.rule and not address.is_global and host not in self.own_hosts:
            raise RowError("forbidden_address", f"{address} is a private address, and {self.rule}")

    def note_public(self, host: str) -> None:
        if self.rule_once_public:
            self.rule, self.own_hosts = self.rule_once_public, ()


ROUTE: ContextVar[Route] = ContextVar("route")  # of the current task's request
_CHECK: ContextVar[Callable[[str], None]] = ContextVar("check")  # of the connection that is being made


def host_of(url: str | URL) -> str:
    """With any port of its own, since another port is another service."""
    return URL(url).host_port_subcomponent or ""


class GuardedConnector(aiohttp.TCPConnector):
    """Follows `ROUTE`, so neither a name, a redirect nor a pooled connection gets round it."""

    def __init__(self) -> None:
        super().__init__(limit=0, socket_factory=_checked_socket)

    async def connect(self, req: Any, traces: Any, timeout: Any) -> Any:
        route, host = ROUTE.get(), host_of(req.url)
        if req.proxy:  # it makes the connection, so the name is judged by what it means here
            for ip in (peers := await _looked_up(req.url)):
                route.check(host, ip)
        _CHECK.set((lambda _: None) if req.proxy else partial(route.check, host))
        connection = await super().connect(req, traces, timeout)
        if not req.proxy:
            try:
                if not (peer := connection.transport and connection.transport.get_extra_info("peername")):
                    raise aiohttp.ServerDisconnectedError
                route.check(host, (peers := [peer[0]])[0])
            except (RowError, aiohttp.ClientError):
                connection.close()
                raise
        if not peers or any(_parsed(ip).is_global for ip in peers):
            route.note_public(host)
        return connection


class _TableRoute(Route):
    def note_public(self, host: str) -> None:
        super().note_public(host)
        _PUBLIC_TABLE_HOSTS.add(host)


_PUBLIC_TABLE_HOSTS: set[str] = set()


def served_from_private_host(address: str) -> bool:
    """Of a file that has been opened. A look-up would not do, since a name's owner chooses each answer."""
    return host_of(address) not in _PUBLIC_TABLE_HOSTS


async def table_session(**_: Any) -> aiohttp.ClientSession:
    """For fsspec, which reads the files of `input.path` and follows their redirects by itself."""

    async def start(*_: Any) -> None:
        ROUTE.set(_TableRoute(rule_once_public="a public one redirected to it; give it as input.path if you trust it"))

    (trace := aiohttp.TraceConfig()).on_request_start.append(start)
    return aiohttp.ClientSession(
        connector=GuardedConnector(),
        trace_configs=[trace],
        cookie_jar=aiohttp.CookieJar(unsafe=True),  # a host may be a bare IP address
        trust_env=True,
        **LONG_HEADERS,
    )


def _checked_socket(address_info: Any) -> socket.socket:
    family, kind, protocol, _, (ip, *_) = address_info
    _CHECK.get()(ip)
    return _new_socket(family, kind, protocol)


def _new_socket(family: int, kind: int, protocol: int) -> socket.socket:
    return socket.socket(family, kind, protocol)


async def _looked_up(url: URL) -> list[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
    except socket.gaierror:  # behind a proxy, it is often the outside's names that cannot be looked up
        return []
    return [str(info[4][0]) for info in found]


def _parsed(ip: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    with suppress(OSError):  # the system also takes an IPv4 address as one number, in hex or in octal
        ip = socket.inet_ntoa(socket.inet_aton(ip))
    address = ipaddress.ip_address(ip.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address
