"""Whole runs, with an engine that echoes."""

import asyncio
import base64
import hashlib
import json
import tempfile
import time
from pathlib import Path

import datasets
import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest

from pipeline.errors import RunFailedError
from pipeline.execution import commits
from stages.core.errors import UsageError
from tests.support.chats import encoded, picture, turn
from tests.support.echo import Echo, EchoJob, manifest, run_echo, stored, write_jsonl

PNG = encoded(picture(0, (30, 20)))
BARE = {"type": "image"}


def questions(folder, count):
    return write_jsonl(folder / "rows.jsonl", [{"id": n, "question": f"q{n}"} for n in range(count)])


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

    monkeypatch.setattr("pipeline.run.execute", lambda *_, **__: pytest.fail("there is nothing to do"))
    assert run_echo(tmp_path, path).skipped == 41


class NoModel(EchoJob):
    def engine(self, plan, meter):
        raise UsageError("no such weights")


def test_other_settings_are_refused_unless_overwriting_and_a_bad_model_destroys_nothing(tmp_path):
    path, out = questions(tmp_path, 2), tmp_path / "out"
    run_echo(tmp_path, path)
    with pytest.raises(UsageError, match=r"generation.seed was 0 and is now 1.*--overwrite"):
        run_echo(tmp_path, path, generation={"seed": 1})
    with pytest.raises(UsageError, match=r"^no such weights$"):
        run_echo(tmp_path, path, overwrite=True, job_type=NoModel)
    assert stored(out)["1"]["response"] == "q1"
    run_echo(tmp_path, path, overwrite=True, prompt={"user": "new {{ question }}"})
    assert [row["response"] for row in stored(out).values()] == ["new q0", "new q1"]


def test_a_folder_with_someone_elses_parquet_is_left_alone(tmp_path):
    (tmp_path / "out/data").mkdir(parents=True)
    pd.DataFrame({"id": ["theirs"]}).to_parquet(tmp_path / "out/data/train.parquet")
    with pytest.raises(UsageError, match="not panscan's"):
        run_echo(tmp_path, questions(tmp_path, 1), overwrite=True)


class WaitsForACommit(EchoJob):
    """Its last row fails the job, but only once the earlier ones can be read."""

    def engine(self, plan, meter):
        class Engine(Echo):
            async def __call__(engine, record):
                deadline = time.monotonic() + 60
                while record.id == "8" and time.monotonic() < deadline:
                    if list(Path(self.reading.input.path).parent.glob("out/data/part-*")):
                        raise ZeroDivisionError("a bug, after a commit")
                    await asyncio.sleep(0.1)
                await super().__call__(record)

        return Engine()


def test_parts_are_committed_while_the_job_runs_and_outlive_a_bug(tmp_path, monkeypatch):
    assert commits.COMMIT_SECONDS < 30
    monkeypatch.setattr(commits, "COMMIT_SECONDS", 0.5)
    path = questions(tmp_path, 9)
    with pytest.raises(RunFailedError, match="a bug, after a commit"):
        run_echo(tmp_path, path, job_type=WaitsForACommit)
    assert pq.read_table(tmp_path / "out/data").num_rows == 8
    assert manifest(tmp_path / "out")["status"] == "failed"


def test_the_audit_catches_a_doubled_row(tmp_path):
    path = questions(tmp_path, 3)
    run_echo(tmp_path, path)
    (part,) = (tmp_path / "out/data").iterdir()
    part.with_name("copy.parquet").write_bytes(part.read_bytes())
    with pytest.raises(RunFailedError, match="3 stored twice"):
        run_echo(tmp_path, path)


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
