"""Reads the error in a server's answer, whatever its HTTP status."""

import json
from typing import Any, NamedTuple

from stages.core.errors import RowError

_STATUS_BY_NAME = {"invalid_request": 400, "invalid_api_key": 401, "authentication": 401, "rate_limit": 429}
_NO_CREDIT = "insufficient_quota"
_CREDIT_IS_RESERVED = "in_flight_budget_exhausted"  # by other requests, until they end
_SPENT_ON_THINKING = "output limit was reached"


class RefusedError(RowError):
    field = ""  # of the request, if the server names one

    @property
    def is_a_crash(self) -> bool:
        return self.kind == "http_500"

    @property
    def took_the_request(self) -> bool:
        """OpenAI answers 400 if a model spends all of its tokens on thinking."""
        return _SPENT_ON_THINKING in self.message


class Refusal(NamedTuple):
    status: int
    message: str
    field: str = ""  # of the request, if the server names one
    credit_is_reserved: bool = False

    @property
    def passing(self) -> bool:
        return self.status in (408, 409, 425, 429) or self.status >= 500 or self.credit_is_reserved


def refusal_in(status: int, content: bytes) -> Refusal | None:
    """A gateway that has already sent 200 puts the real status into the body."""
    if (error := _error_in(content)) is None:
        return None if status == 200 else Refusal(status, content.decode(errors="replace"))
    code, names, whole = str(error.get("code")), f"{error.get('code')} {error.get('type')}", json.dumps(error)
    if _NO_CREDIT in names:
        status = 402
    elif status == 200:
        named = [number for name, number in _STATUS_BY_NAME.items() if name in names]
        status = int(code) if code.isdecimal() and 400 <= int(code) < 600 else max(named, default=502)
    message, field = str(error.get("message") or whole), str(error.get("param") or "")
    return Refusal(status, message, field, status == 402 and _CREDIT_IS_RESERVED in whole)


def _error_in(content: bytes) -> dict[str, Any] | None:
    try:
        body = json.loads(content)
        body = body[0] if isinstance(body, list) else body  # as Gemini sends it
        error = body.get("error") or (body["choices"][0].get("error") if body.get("choices") else None)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return (error if isinstance(error, dict) else {"message": error}) if error else None
