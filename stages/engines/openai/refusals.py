"""Reads the error in a server's answer, whatever its HTTP status."""

import json
from typing import Any, NamedTuple

_STATUS_BY_NAME = {"invalid_request": 400, "invalid_api_key": 401, "authentication": 401, "rate_limit": 429}
_NO_CREDIT = "insufficient_quota"


class Refusal(NamedTuple):
    status: int
    message: str
    field: str = ""  # of the request, if the server names one


def refusal_in(status: int, content: bytes) -> Refusal | None:
    """A gateway that has already sent 200 puts the real status into the body."""
    if (error := _error_in(content)) is None:
        return None if status == 200 else Refusal(status, content.decode(errors="replace"))
    code, names = str(error.get("code")), f"{error.get('code')} {error.get('type')}"
    if _NO_CREDIT in names:
        status = 402
    elif status == 200:
        named = [number for name, number in _STATUS_BY_NAME.items() if name in names]
        status = int(code) if code.isdecimal() and 400 <= int(code) < 600 else max(named, default=502)
    return Refusal(status, str(error.get("message") or json.dumps(error)), str(error.get("param") or ""))


def _error_in(content: bytes) -> dict[str, Any] | None:
    try:
        body = json.loads(content)
        error = body.get("error") or (body["choices"][0].get("error") if body.get("choices") else None)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return (error if isinstance(error, dict) else {"message": error}) if error else None
