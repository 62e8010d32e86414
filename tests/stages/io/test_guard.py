"""A downloaded table cannot reach inward. Every socket is a stub that leads to the test's server, or nowhere."""

import json

import pytest

from stages.core.errors import UsageError
from tests.support.jobs.echo import run_echo, stored, write_jsonl
from tests.support.models.chats import encoded, picture
from tests.support.servers import status

PNG = encoded(picture(0, (4, 5)))
DONE, REFUSED = "q 4x5", "forbidden_address"


def rows_of(references):
    return [{"id": name, "question": "q", "image": str(reference)} for name, reference in references.items()]


def serve_table(server, references):
    server.routes["/a.png"] = PNG
    server.routes["/rows.jsonl"] = "\n".join(map(json.dumps, rows_of(references))).encode()


def outcomes(folder, path, **sections):
    run_echo(folder, path, overwrite=True, fetch={"retries": 0} | sections.pop("fetch", {}), **sections)
    results = {key: row["response"] for key, row in stored(folder / "out").items()}
    return results | {key: row["error"] for key, row in stored(folder / "out", "errors").items()}


def test_a_table_on_a_private_host_names_that_host_and_the_public_web_alone(server, connections, tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(PNG)
    allowed = {"relative": "a.png", "own": f"{server.url}/a.png", "public": "http://public.test/a.png"}
    inward = {"file": secret.as_uri(), "host": "http://intranet.test/a.png", "port": "http://127.0.0.1:9/a.png"}
    serve_table(server, allowed | inward | {"store": "s3://bucket/a.png", "hop": "hop.png"})
    server.routes["/hop.png"] = status(302, Location="http://intranet.test/a.png")
    found = outcomes(tmp_path, f"{server.url}/rows.jsonl")
    assert found == dict.fromkeys(allowed, DONE) | dict.fromkeys([*inward, "store", "hop"], REFUSED)
    assert "10.0.0.5" not in connections

    serve_table(server, inward)
    found = outcomes(tmp_path, f"{server.url}/rows.jsonl", fetch={"allow_private": True})
    assert found == {"file": DONE, "host": "connection", "port": "connection"}


def test_a_public_table_names_no_private_host(server, connections, tmp_path):
    serve_table(server, {"own": "a.png", "loopback": f"{server.url}/a.png"})
    assert outcomes(tmp_path, "http://public.test/rows.jsonl") == {"own": DONE, "loopback": REFUSED}
    assert "127.0.0.1" not in connections


def test_a_downloaded_table_stays_inside_the_image_root(server, connections, tmp_path):
    (root := tmp_path / "photos").mkdir()
    for path in (root / "a.png", tmp_path / "secret.png", tmp_path / "photos.png"):
        path.write_bytes(PNG)
    outside = {"up": "../secret.png", "absolute": tmp_path / "secret.png", "prefix": tmp_path / "photos.png"}
    serve_table(server, {"inside": "a.png"} | outside)
    found = outcomes(tmp_path, f"{server.url}/rows.jsonl", input={"image_root": str(root)})
    assert found == {"inside": DONE} | dict.fromkeys(outside, REFUSED)


def test_a_public_address_never_redirects_to_a_private_one(server, connections, tmp_path):
    serve_table(server, {"own": "a.png"})
    server.routes["/in.png"] = status(302, Location=f"{server.url}/a.png")
    server.routes["/in.jsonl"] = status(302, Location=f"{server.url}/rows.jsonl")
    # The first row leaves a connection to the private host in the pool.
    references = {"direct": f"{server.url}/a.png", "redirected": "http://public.test/in.png"}
    own = write_jsonl(tmp_path / "own.jsonl", rows_of(references))
    assert outcomes(tmp_path, own, fetch={"concurrency": 1}) == {"direct": DONE, "redirected": REFUSED}
    assert outcomes(tmp_path, own, fetch={"allow_private": True}) == {"direct": DONE, "redirected": DONE}
    with pytest.raises(UsageError, match="a public one redirected to it"):
        run_echo(tmp_path, "http://public.test/in.jsonl")
    assert not server.requests["/rows.jsonl"]


def test_a_proxy_is_not_asked_for_a_private_host_on_a_downloaded_tables_behalf(
    server, connections, tmp_path, monkeypatch
):
    serve_table(server, {"public": "http://public.test/a.png", "private": "http://intranet.test/a.png"})
    server.routes |= {f"http://{host}.test/a.png": PNG for host in ("public", "intranet")}
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert outcomes(tmp_path, f"{server.url}/rows.jsonl") == {"public": DONE, "private": REFUSED}
    assert [path for path in server.requests if "://" in path] == ["http://public.test/a.png"]


def test_a_redirects_cookie_goes_with_that_download_and_no_other(server, tmp_path):
    server.routes["/in.png"] = status(302, Location="/a.png", Set_Cookie="pass=a/b==; Path=/")
    server.routes["/a.png"] = server.routes["/b.png"] = lambda handler: handler.reply(
        200 if handler.headers["Cookie"] == "pass=a/b==" else 403, PNG
    )
    own = write_jsonl(tmp_path / "own.jsonl", rows_of({"a": f"{server.url}/in.png", "b": f"{server.url}/b.png"}))
    assert outcomes(tmp_path, own, fetch={"concurrency": 1}) == {"a": DONE, "b": "http_403"}
