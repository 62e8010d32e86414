"""Fetching, against real files and a real HTTP server on loopback."""

import asyncio
import base64
import email.utils
import os
import socket
import struct
import threading
import time

import fsspec
import pytest

from stages.core.meter import Meter
from stages.io import http
from stages.media.fetch import Fetch, FetchOptions
from tests.support.inputs import read
from tests.support.models.harness import composed, fetched
from tests.support.servers import in_turn, serving, status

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


def test_retry_after_is_honoured_up_to_its_cap(server, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(http.asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    later = email.utils.formatdate(time.time() + 3600, usegmt=True)
    faults = [status(429, Retry_After="7"), status(503, Retry_After=later), status(503, Retry_After="soon")]
    server.routes["/a"] = in_turn(*faults, status(200, BODY))
    assert fetch(f"{server.url}/a", backoff=1) == BODY
    first, second, third = filter(None, waits)
    assert (first, second) == (7, 30)
    assert 4 <= third <= 6


def test_a_user_agent_is_sent_and_a_redirect_followed(server):
    server.routes["/a"] = status(302, Location="b c")
    server.routes["/b%20c"] = lambda handler: handler.reply(
        200 if "panscan" in handler.headers["User-Agent"] else 403, BODY
    )
    server.routes["/loop"] = status(302, Location="/loop")
    assert (fetch(f"{server.url}/a"), fetch(f"{server.url}/loop").kind) == (BODY, "redirects")


def test_a_body_past_the_cap_ends_there_whether_or_not_it_says_its_length(server, tmp_path):
    server.routes |= {"/endless": streams(b"x" * 2**20, 0), "/honest": status(200, Content_Length=2**40)}
    (tmp_path / "big").write_bytes(bytes(2**21))
    for reference in (f"{server.url}/endless", f"{server.url}/honest", str(tmp_path / "big"), bytes(2**21)):
        assert "fetch.max_bytes" in fetch(reference, max_bytes=2**20).message


def test_spaces_are_escaped_and_a_signed_urls_escapes_are_kept(server):
    server.routes["/a%20b/%C3%A9%2Fc.png?sig=x%2Fy%3D%7E&n=1"] = BODY
    assert fetch(f"{server.url}/a b/\xe9%2Fc.png?sig=x%2Fy%3D%7E&n=1") == BODY


def test_a_data_uri_with_parameters_and_line_breaks():
    assert fetch("data:image/png;name=a.png;charset=utf-8;base64," + base64.encodebytes(BODY).decode()) == BODY


@pytest.mark.parametrize("name", ["a b.png", "caf\xe9.png", "a#1.png", "50%25.png", "a[1].png", "zip::a.png", "*.png"])
def test_a_reference_names_that_file_and_is_never_a_glob_or_a_chain(tmp_path, name):
    for decoy in ("a1.png", "a.png", "50%.png"):
        (tmp_path / decoy).write_bytes(b"another")
    (tmp_path / name).write_bytes(BODY)
    assert fetch(name, root=tmp_path) == BODY
    assert read(tmp_path, prompt={"user": "Hi"})[name].images[0].address == str(tmp_path / name)


def test_a_slow_host_holds_up_no_other_and_gets_few_connections(server):
    others_done, open_then = threading.Event(), []

    def last_of_the_others(handler):
        time.sleep(0.3)
        open_then.append(len(slow.requests))
        handler.reply(200, BODY)
        others_done.set()

    with serving() as slow:
        slow.routes |= {f"/{n}": lambda h: h.reply(200 if others_done.wait(20) else 404, BODY) for n in range(12)}
        server.routes["/a"] = last_of_the_others
        urls = [*(f"{slow.url}/{n}" for n in range(12)), f"{server.url}/a"]
        assert not any(record.failure for record in fetch_all(urls, per_host=3, concurrency=4))
    assert open_then[0] <= 3


@pytest.mark.parametrize(
    ("header", "refused"),
    [
        ("noai", True),
        ("noindex, NoImageAI", True),
        ("panscan: noai", True),
        ("otherbot: noai", False),
        ("noindex", False),
    ],
)
def test_a_server_can_opt_out(server, header, refused):
    server.routes["/a"] = status(200, BODY, X_Robots_Tag=header)
    assert (fetch(f"{server.url}/a") != BODY) == refused
    assert fetch(f"{server.url}/a", respect_noai=False) == BODY


LINK_LOCAL = [
    "169.254.169.254",
    "metadata.test",
    "[fe80::1]",
    "[::ffff:169.254.169.254]",
    "0xa9fea9fe",
    "[fd00:ec2::254]",
]


@pytest.mark.parametrize("url", [*(f"http://{host}/a" for host in LINK_LOCAL), "ftp://intranet.test/a"])
def test_a_forbidden_address_gets_no_request_even_behind_a_redirect(server, connections, url):
    server.routes["/a"] = status(302, Location=url)
    assert (fetch(url).kind, fetch(f"{server.url}/a").kind) == ("forbidden_address",) * 2
    assert connections == ["127.0.0.1"]


def test_public_only_also_refuses_private_addresses_and_files(server, connections):
    references = [f"{server.url}/a", "http://intranet.test/a", "http://192.168.0.1/a", __file__]
    assert {record.failure.kind for record in fetch_all(references, public_only=True)} == {"forbidden_address"}
    assert connections == []
    assert fetch("http://intranet.test/a", retries=0).kind == "connection"
    assert connections == ["10.0.0.5"]


def test_a_password_in_a_url_is_sent_and_not_repeated(server):
    failure = fetch(server.url.replace("//", "//me:hunter2@") + "/a?X-Amz-Signature=hunter3&w=5")
    ((headers,),) = server.requests.values()
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()
    assert "hunter" not in failure.message
    assert "w=5" in failure.message


def test_a_long_response_header_is_taken_from_an_images_server_and_from_a_tables(server):
    server.routes["/a.png"] = status(200, b"pixels", Content_Security_Policy="x" * 9000)
    server.routes["/a.jsonl"] = status(200, b'{"question": "q"}', Content_Security_Policy="x" * 9000)
    (record,) = fetch_all([f"{server.url}/a.png"])
    assert (record.images[0].data, list(read(f"{server.url}/a.jsonl"))) == (b"pixels", ["a.jsonl#line=1"])
