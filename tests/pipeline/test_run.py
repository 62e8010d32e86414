"""Whole runs, with an engine that echoes."""

import base64
import hashlib
import json
import tempfile
from pathlib import Path

import datasets
import duckdb
import pandas as pd
import pytest

from pipeline.errors import RunFailedError
from pipeline.execute import choosing
from pipeline.execute.writing import PartWriter
from stages.core.errors import UsageError
from tests.support.jobs.echo import manifest, questions, run_echo, stored, write_jsonl
from tests.support.models.chats import encoded, picture, turn

PNG = encoded(picture(0, (30, 20)))
BARE = {"type": "image"}


def test_every_row_ends_as_one_result_or_one_error_and_the_output_opens_anywhere(tmp_path, server):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "broken.png").write_bytes(PNG[:90])
    server.routes["/a.png"] = PNG
    uri = "data:image/png;base64," + base64.b64encode(PNG).decode()
    chat = [turn("user", "one", BARE), turn("assistant", "fine"), turn("user", BARE, "two")]
    rows = [
        {"id": "chat", "messages": chat, "images": ["a.png", uri], "label": 7},
        {"id": "url", "question": "what", "image": f"{server.url}/a.png"},
        {"id": "text", "question": "hello"},
        {"id": "dead", "question": "what", "image": f"{server.url}/gone.png", "label": 8},
        {"id": "broken", "question": "what", "image": "broken.png"},
        {"id": "mismatch", "messages": chat, "images": ["a.png"]},
    ]
    result = run_echo(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows))
    out = tmp_path / "out"
    assert (result.rows, result.done, result.failed, result.ok) == (6, 3, 3, True)

    data, errors = stored(out), stored(out, "errors")
    assert {key: row["response"] for key, row in data.items()} == {
        "chat": "two 30x20 30x20",
        "url": "what 30x20",
        "text": "hello",
    }
    sha = hashlib.sha256(PNG).hexdigest()
    parts = [[part["text"] or part["image"] for part in message["content"]] for message in data["chat"]["messages"]]
    assert parts == [["one", str(tmp_path / "a.png")], ["fine"], [f"sha256:{sha}", "two"]]
    assert data["chat"]["images"] == [{"bytes": None, "path": str(tmp_path / "a.png")}, {"bytes": PNG, "path": None}]
    assert data["chat"]["image_info"] == [{"sha256": sha, "width": 30, "height": 20, "crops": []}] * 2
    assert json.loads(data["chat"]["input"]) == {"label": 7}
    assert {key: (row["stage"], row["error"]) for key, row in errors.items()} == {
        "dead": ("fetch", "http_404"),
        "broken": ("decode", "broken_image"),
        "mismatch": ("render", "image_count"),
    }
    assert json.loads(errors["dead"]["input"])["label"] == 8
    assert manifest(out)["status"] == "finished"
    assert manifest(out)["errors"] == result.errors

    for folder, rows in (("data", data), ("errors", errors)):
        assert set(pd.read_parquet(out / folder)["id"]) == set(rows)
        assert {key for (key,) in duckdb.sql(f"select id from '{out}/{folder}/*.parquet'").fetchall()} == set(rows)
        loaded = datasets.load_dataset("parquet", data_dir=str(out / folder), split="train", cache_dir=tmp_path / "hf")
        assert {row["id"]: row for row in loaded} == rows
    loaded = datasets.Dataset.from_parquet(str(out / "data/*.parquet"), cache_dir=tmp_path / "hf")
    decoded = loaded.filter(lambda row: row["id"] == "chat").cast_column("images", datasets.List(datasets.Image()))
    assert [image.size for image in decoded[0]["images"]] == [(30, 20)] * 2


def test_a_second_run_does_only_what_is_missing(tmp_path, monkeypatch):
    out = tmp_path / "out"
    rows = [{"id": n, "question": f"q{n}"} for n in range(40)] + [{"id": "late", "question": "q", "image": "late.png"}]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert run_echo(tmp_path, path, input={"limit": 25}).done == 25
    assert duckdb.sql(f"select count(id) from '{out}/errors/*.parquet'").fetchall() == [(0,)]
    first_parts = {part: part.read_bytes() for part in (out / "data").iterdir()}

    result = run_echo(tmp_path, path, resources={"block_rows": 3}, fetch={"timeout": 5})
    assert (result.skipped, result.done, result.failed) == (25, 40, 1)
    assert all(part.read_bytes() == content for part, content in first_parts.items())

    assert run_echo(tmp_path, path).failed == 1
    assert "engines_loaded" not in manifest(out)["counts"]

    (tmp_path / "late.png").write_bytes(PNG)
    assert run_echo(tmp_path, path).failed == 0
    assert (len(stored(out)), stored(out, "errors")) == (41, {})

    monkeypatch.setitem(choosing._EXECUTORS, "local", lambda *_, **__: pytest.fail("there is nothing to do"))
    assert run_echo(tmp_path, path).skipped == 41


def test_a_folder_with_someone_elses_parquet_is_left_alone(tmp_path):
    (tmp_path / "out/data").mkdir(parents=True)
    pd.DataFrame({"id": ["theirs"]}).to_parquet(tmp_path / "out/data/train.parquet")
    with pytest.raises(UsageError, match="not panscan's"):
        run_echo(tmp_path, questions(tmp_path, 1), overwrite=True)


def test_a_doubled_row_is_stored_once_by_the_next_run_unless_a_users_file_would_change(tmp_path):
    path = questions(tmp_path, 3)
    run_echo(tmp_path, path)
    (part,) = (tmp_path / "out/data").iterdir()
    (copy := part.with_name("copy.parquet")).write_bytes(part.read_bytes())
    with pytest.raises(UsageError, match=r"did not write: data/copy\.parquet"):
        run_echo(tmp_path, path)
    copy.rename(part.with_name("part-20000101T000000-000000-1.parquet"))
    assert (run_echo(tmp_path, path).skipped, len(stored(tmp_path / "out"))) == (3, 3)


@pytest.mark.parametrize(("times", "found"), [(0, "1 input id.s. missing and 0"), (2, "0 input id.s. missing and 1")])
def test_the_audit_catches_a_row_that_a_writer_lost_or_doubled(tmp_path, monkeypatch, times, found):
    write = PartWriter.write
    monkeypatch.setattr(PartWriter, "write", lambda self, n, rows, a: write(self, n, rows[:1] * times + rows[1:], a))
    with pytest.raises(RunFailedError, match=found):
        run_echo(tmp_path, questions(tmp_path, 3))
    monkeypatch.undo()
    assert (run_echo(tmp_path, questions(tmp_path, 3)).done, len(stored(tmp_path / "out"))) == (3, 3)


def test_secrets_in_urls_reach_no_file_and_no_message(tmp_path, server, capfd):
    base = server.url.replace("//", "//me:hunter2@")
    rows = [
        {"id": url, "question": "q", "image": url, "source": url}
        for url in (f"{base}/{n}.png?token=hunter3" for n in "ab")
    ]
    server.routes |= {"/rows.jsonl?sig=hunter4": "\n".join(map(json.dumps, rows)).encode(), "/a.png?token=hunter3": PNG}
    result = run_echo(tmp_path, f"{server.url}/rows.jsonl?sig=hunter4")
    out = tmp_path / "out"
    log = Path(tempfile.gettempdir(), f"panscan-{manifest(out)['run_id']}.log").read_text()
    assert (result.done, result.failed) == (1, 1)
    assert "hunter" not in str([stored(out), stored(out, "errors"), manifest(out), log, capfd.readouterr()])
