"""Which parts of a URL are credentials."""

import re

_USER = re.compile(r"(?<=://)([^/?#]*)@")
_PARAMETER = re.compile(r"(?<=[?&;#])([^=&;#?]+)=((?:(?![,|]\w+://)[^&;#])*)")  # up to the next URL of a list
_CONTAINERS = ("abfs://", "abfss://", "az://")  # in these, what stands before the @ is the name of a container
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Of a name's words, in lower case and joined by spaces. S3, GCS, CloudFront and OSS sign with `Signature` and
# `X-…-Signature`, `-Credential` and `-Security-Token`; Azure with `sig`; Akamai with `hdnts`, `hdnea` and `__token__`.
_CREDENTIAL = re.compile(
    r"(token|secret|password|passwd|passphrase|signature|credentials?|authorization|sess(ion)? ?id|google ?access ?id"
    r"|(api|app|access|account|auth|client|consumer|license|private|secret|session|subscription) ?key( ?id)?"
    r"|\b(sig|pwd|jwt|hmac|hdnts|hdnea|rlkey|resourcekey))$"
)
_PAGING = re.compile(r"(page|next|continuation|pagination|sync) ?token$")
# These hold a credential in some APIs, as `key` does at Google and `code` at Azure, and a plain word in others.
_SHORTEST_SECRET = {"key": 6, "pass": 6, "auth": 6, "code": 20, "session": 20}
_FILE_NAME = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}$")


def mask(url: str) -> str:
    if not url.lower().startswith(_CONTAINERS):
        url = _USER.sub(lambda user: "***@" if ":" in user[1] or _looks_secret(user[1], 16) else user[0], url)
    return _PARAMETER.sub(lambda pair: f"{pair[1]}=***" if _is_credential(pair[1], pair[2]) else pair[0], url)


def _is_credential(name: str, value: str) -> bool:
    words = " ".join(_WORD.findall(name)).lower()
    if shortest := _SHORTEST_SECRET.get(words.rpartition(" ")[2] if words.endswith("auth") else words):
        return _looks_secret(value, shortest)
    return bool(value and _CREDENTIAL.search(words) and not _PAGING.search(words))


def _looks_secret(value: str, shortest: int) -> bool:
    """Letters with digits, or a long run of mixed case. Words, numbers and file names do not."""
    if len(value) < shortest or _FILE_NAME.search(value):
        return False
    if re.search("[0-9]", value):
        return bool(re.search("[A-Za-z]", value))
    return len(value) >= 20 and value.lower() != value != value.upper()
