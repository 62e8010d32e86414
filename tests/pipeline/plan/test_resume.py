"""A job that is run again and again over an input that changes."""

import json
import os
import shutil

import huggingface_hub
import pytest

from stages.core.errors import UsageError
from tests.support.jobs.echo import EchoWorker, manifest, run_echo, stored, write_jsonl
from tests.support.models.chats import encoded, image, picture, turn
from tests.support.servers import status


def draw(path, width):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(picture(0, (width, 5)), "BMP"))


def test_only_new_and_changed_rows_are_done_and_they_replace_their_old_results(tmp_path, server):
    folder, out = tmp_path / "set", tmp_path / "out"
    for name in "abc":
        draw(folder / f"{name}.bmp", 4)
    server.routes["/a"] = encoded(picture(0, (7, 7)))
    rows = {
        "same": {"question": "q", "image": "a.bmp"},
        "text": {"question": "old", "image": "a.bmp"},
        "file": {"question": "q", "image": "b.bmp"},
        "chat": {"messages": [turn("user", image("b.bmp"), "q")]},
        "gone": {"question": "q", "image": "c.bmp"},
        "url": {"question": "q", "image": f"{server.url}/a"},
    }

    def run(folder):
        return run_echo(tmp_path, write_jsonl(folder / "rows.jsonl", [{"id": key, **row} for key, row in rows.items()]))

    run(folder)
    before = (folder / "b.bmp").stat()
    (folder / "b.bmp").write_bytes(encoded(picture(0, (20, 1)), "BMP"))
    os.utime(folder / "b.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (folder / "b.bmp").stat().st_size == before.st_size
    (folder / "a.bmp").touch()
    (folder / "c.bmp").unlink()
    rows = {"new": {"question": "new"}} | rows | {"text": {"question": "new", "image": "a.bmp"}}
    result = run(folder)
    assert (result.skipped, result.done, result.failed, manifest(out)["counts"]["changed"]) == (3, 7, 0, 3)
    replies = {"same": "q 4x5", "text": "new 4x5", "file": "q 20x1", "chat": "q 20x1", "url": "q 7x7", "new": "new"}
    assert {key: row["response"] for key, row in stored(out).items()} == replies | {"gone": "q 4x5"}
    replaced = {key: row["response"] for key, row in stored(out, "replaced").items()}
    assert replaced == {"text": "old 4x5", "file": "q 4x5", "chat": "q 4x5"}
    assert len(server.requests["/a"]) == 1

    del rows["gone"]
    assert run(shutil.copytree(folder, tmp_path / "copy")).skipped == 6
    assert stored(out, "errors") == {}
    history = [json.loads(path.read_text())["counts"] for path in sorted(out.glob("runs/*"), key=os.path.getmtime)]
    assert [(counts["done"], counts["skipped"]) for counts in history] == [(6, 0), (7, 3), (6, 6)]


def todo(path, out):
    result = run_echo(out.parent, path, prompt={"user": "Hi"})
    return result.rows - result.skipped


def test_an_image_folder_may_be_copied_and_its_untouched_files_are_not_read(tmp_path, monkeypatch):
    for n in range(3):
        draw(tmp_path / f"set/{n}.bmp", 4)
    todo(tmp_path / "set", tmp_path / "out")
    copy = shutil.copytree(tmp_path / "set", tmp_path / "copy")
    assert todo(copy, tmp_path / "out") == 0
    draw(copy / "1.bmp", 8)
    assert todo(copy, tmp_path / "out") == 1
    monkeypatch.setattr("stages.media.fetch.read_file", lambda *_: pytest.fail("a file was read"))
    assert todo(copy, tmp_path / "out") == 0


def test_a_repeated_id_is_caught_among_finished_rows_too(tmp_path):
    rows = [{"id": n, "image": str(tmp_path / "a.bmp")} for n in range(3)]
    draw(tmp_path / "a.bmp", 4)
    todo(path := write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out")
    with pytest.raises(UsageError, match="'1' appears twice"):
        todo(write_jsonl(path, [*rows, rows[1]]), tmp_path / "out")


def test_a_key_limits_retries_to_failures_that_may_pass_and_rows_that_changed(tmp_path, server):
    server.routes |= {"/busy": status(503), "/gone": status(404)}
    images = {"busy": f"{server.url}/busy", "gone": f"{server.url}/gone", "late": "late.bmp"}
    path = write_jsonl(tmp_path / "rows.jsonl", [{"id": key, "question": "q", "image": i} for key, i in images.items()])
    run_echo(tmp_path, path, fetch={"retries": 0})
    server.routes["/busy"] = encoded(picture(0))
    draw(tmp_path / "late.bmp", 4)
    result = run_echo(tmp_path, path, retry="retryable")
    assert (result.done, result.errors, len(server.requests["/gone"])) == (2, {"fetch: http_404": 1}, 1)
    assert list(stored(tmp_path / "out", "errors")) == ["gone"]


class NotesItsCommit(EchoWorker):
    def engine(self, plan, meter):
        meter.notice(f"loaded {self.engine_settings.checkpoint.commit}")
        return super().engine(plan, meter)


def test_a_model_that_has_moved_on_the_hub_does_not_mix_in(tmp_path, monkeypatch):
    for commit, rows in (("old", 1), ("new", 2)):
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", lambda *_, c=commit, **__: f"/snapshots/{c}/config.json"
        )
        path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q"}] * rows)
        run_echo(tmp_path, path, input={"images": []}, worker_type=NotesItsCommit, model_={"name": "some/model"})
        assert (manifest(tmp_path / "out")["model_commit"], manifest(tmp_path / "out")["notices"]) == (
            "old",
            ["loaded old"],
        )
