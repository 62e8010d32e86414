"""Tells a store's failures that may pass from its answers, whichever client raised them."""

import socket
import ssl
from collections.abc import Iterator

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
# Of Python, aiohttp, botocore, requests, google-auth and azure-core. By name, since most are optional.
_BROKEN_CONNECTIONS = {
    "ConnectionError",
    "TimeoutError",
    "ClientConnectionError",
    "ClientPayloadError",
    "HTTPClientError",
    "IncompleteReadError",
    "TransportError",
    "ServiceRequestError",
    "ServiceResponseError",
}


def status_of(error: BaseException) -> int | None:
    """That of the HTTP answer behind it."""
    for one in _chain(error):
        response = getattr(one, "response", None)
        in_boto = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        if isinstance(status := in_boto or getattr(one, "status_code", None) or getattr(one, "code", None), int):
            return status
    return None


def may_pass(error: BaseException, has_answered: bool) -> bool:
    """A bad certificate is a mistake in the address, and so is an unknown name, unless the store `has_answered`."""
    for one in _chain(error, implicit=True):
        is_unknown = isinstance(one, socket.gaierror) and one.errno != socket.EAI_AGAIN
        if isinstance(one, ssl.SSLCertVerificationError) or (is_unknown and not has_answered):
            return False
    kinds = {kind.__name__ for one in _chain(error) for kind in type(one).__mro__}
    return status_of(error) in _PASSING_STATUSES or not kinds.isdisjoint(_BROKEN_CONNECTIONS)


def _chain(error: BaseException | None, implicit: bool = False) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if implicit else None)
