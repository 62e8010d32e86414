"""Fetching, against real files and a real HTTP server on loopback."""

import base64
import os
import socket
import struct
import threading
import time

import fsspec
import pytest

from stages.fetch import Fetch, FetchOptions
from stages.meter import Meter
from tests.harness import composed, fetched
from tests.servers import in_turn, status

BODY = b"\x89PNG pretend" * 10


def fetch_all(references, root="/data", **options):
    records = [composed({"question": "q", "image": reference}, root=str(root)) for reference in references]
    return fetched(records, Fetch(FetchOptions(**{"backoff": 0.01} | options), Meter()))


def fetch(reference, **options):
    """The bytes, or the failure."""
    (record,) = fetch_all([reference], **options)
    return record.failure or record.images[0].data


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    os.close(handler.connection.detach())


def streams(chunk, pause):
    def route(handler):
        handler.reply(200, headers={"Content-Length": None})
        for _ in range(2000):
            handler.wfile.write(chunk)
            time.sleep(pause)

    return route


def test_every_kind_of_reference_gives_the_bytes(tmp_path, server):
    (tmp_path / "a b.png").write_bytes(BODY)
    server.routes["/a.png"] = BODY
    fsspec.filesystem("memory").pipe_file("/bucket/a.png", BODY)
    references = [
        "a b.png",
        str(tmp_path / "a b.png"),
        (tmp_path / "a b.png").as_uri(),
        f"{server.url}/a.png",
        "memory://bucket/a.png",
        "data:image/png;base64," + base64.b64encode(BODY).decode(),
        BODY,
        {"bytes": BODY, "path": "former-name.png"},
        {"bytes": None, "path": "a b.png"},
    ]
    records = fetch_all(references, tmp_path, schemes=["file", "http", "memory"])
    assert [record.failure or record.images[0].data for record in records] == [BODY] * len(references)


def test_rows_are_fetched_concurrently(server):
    everyone = threading.Barrier(10, timeout=20)
    server.routes.update({f"/{n}": lambda h: (everyone.wait(), h.reply(200, BODY)) for n in range(10)})
    assert not any(record.failure for record in fetch_all([f"{server.url}/{n}" for n in range(10)], retries=0))


@pytest.mark.parametrize("fault", [status(429), status(503), reset], ids=["429", "503", "reset"])
def test_a_passing_fault_is_retried(server, fault):
    server.routes["/a"] = in_turn(fault, fault, status(200, BODY))
    assert fetch(f"{server.url}/a") == BODY


def test_retries_end_in_a_retryable_error(server):
    server.routes["/a"] = status(503)
    failure = fetch(f"{server.url}/a", retries=2)
    assert (failure.kind, failure.retryable, len(server.requests["/a"])) == ("http_503", True, 3)


@pytest.mark.parametrize("code", [403, 404, 410])
def test_a_lasting_refusal_is_asked_once(server, code):
    server.routes["/a"] = status(code)
    failure = fetch(f"{server.url}/a")
    assert (failure.kind, failure.retryable, len(server.requests["/a"])) == (f"http_{code}", False, 1)
    assert f"HTTP {code}" in failure.message


def test_a_body_that_drips_ends_at_the_deadline(server):
    server.routes["/a"] = streams(b"x", 0.05)
    assert fetch(f"{server.url}/a", timeout=0.3, retries=0).kind == "timeout"


def test_what_is_not_a_regular_file_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    assert [fetch(name, root=tmp_path).kind for name in ("pipe.png", ".", "gone.png")] == ["not_found"] * 3
