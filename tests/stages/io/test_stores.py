"""Which of a client's errors may pass, and what a missing client says."""

import socket
import ssl
import sys

import pytest
from botocore.exceptions import EndpointConnectionError, NoCredentialsError

from stages.io.store_failures import may_pass
from tests.support.command import invoke


def unreachable(because):
    error = EndpointConnectionError(endpoint_url="http://store")
    error.__context__ = because
    return error


@pytest.mark.parametrize(
    ("error", "at_first", "later"),
    [
        (unreachable(ConnectionRefusedError()), True, True),
        (unreachable(socket.gaierror(socket.EAI_AGAIN, "")), True, True),
        (unreachable(socket.gaierror(socket.EAI_NONAME, "")), False, True),
        (unreachable(ssl.SSLCertVerificationError()), False, False),
        (NoCredentialsError(), False, False),
        (FileNotFoundError(), False, False),
    ],
)
def test_a_mistake_in_the_settings_is_no_outage(error, at_first, later):
    assert (may_pass(error, has_answered=False), may_pass(error, has_answered=True)) == (at_first, later)


@pytest.mark.parametrize("key", ["input", "output"])
@pytest.mark.parametrize(
    ("scheme", "client", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_client_is_named_by_its_extra(tmp_path, monkeypatch, key, scheme, client, extra):
    monkeypatch.setitem(sys.modules, client, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    (tmp_path / "rows.txt").write_text("a\n")
    job = ["input.path=rows.txt", "output.path=out", "steps=[{name: n, function: 'builtins:len'}]"]
    ended = invoke("run", *job, f"{key}.path={scheme}://bucket/x", cwd=tmp_path)
    assert (ended.returncode, f"needs the `{extra}` extra: pip install '.[{extra}]'" in ended.stderr) == (2, True), (
        ended.stderr
    )
