"""A job that is run again and again over an input that changes."""

import gc
import json
import os
import shutil
import threading
import time

import huggingface_hub
import pytest
import ray.data

from pipeline.config.parts import make_job
from pipeline.errors import RunFailedError
from pipeline.execution.block import Block
from pipeline.execution.ray import graph
from pipeline.execution.ray.sink import Sink
from pipeline.planning.ledger import Ledger
from pipeline.store import lock
from pipeline.store.output import Output
from stages.core.errors import UsageError
from tests.support.chats import encoded, image, picture, turn
from tests.support.echo import EchoJob, manifest, run_echo, stored, write_jsonl
from tests.support.harness import make_config
from tests.support.inputs import survey
from tests.support.outputs import write_output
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


def todo(path, out, retry_all=True):
    config = make_config(path=path, output=out, prompt={"user": "Hi"})
    return survey(config, Ledger(Output(str(out)), fresh=False, retry_all=retry_all)).todo


def test_an_image_folder_may_be_copied_and_its_untouched_files_are_not_read(tmp_path, monkeypatch):
    for n in range(3):
        draw(tmp_path / f"set/{n}.bmp", 4)
    write_output(tmp_path / "set", tmp_path / "out", {}, prompt={"user": "Hi"})
    copy = shutil.copytree(tmp_path / "set", tmp_path / "copy")
    assert todo(copy, tmp_path / "out") == 0
    draw(copy / "1.bmp", 8)
    assert todo(copy, tmp_path / "out") == 1
    monkeypatch.setattr("stages.media.fetch.read_file", lambda *_: pytest.fail("a file was read"))
    assert todo(tmp_path / "set", tmp_path / "out") == 0


def test_a_repeated_id_is_caught_among_finished_rows_too(tmp_path):
    rows = [{"id": n, "image": str(tmp_path / "a.bmp")} for n in range(3)]
    draw(tmp_path / "a.bmp", 4)
    write_output(path := write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", {}, prompt={"user": "Hi"})
    with pytest.raises(UsageError, match="'1' stands twice"):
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


def test_a_job_stops_early_when_a_server_is_down(ray_cluster, tmp_path, server):
    def down(handler):
        time.sleep(0.02)
        handler.reply(503)

    server.routes |= {f"/{n}": down for n in range(5000)}
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q", "image": f"{server.url}/{n}"} for n in range(5000)])
    with pytest.raises(RunFailedError, match=r"last 200 rows failed in fetch: http_503"):
        run_echo(tmp_path, path, executor="ray", fetch={"retries": 0})
    assert len(server.requests) < 2000
    assert not [thread for thread in threading.enumerate() if "StreamingExecutor" in thread.name]


class NotesItsCommit(EchoJob):
    def engine(self, plan, meter):
        meter.notice(f"loaded {self.engine_settings.checkpoint.commit}")
        return super().engine(plan, meter)


def test_a_model_that_has_moved_on_the_hub_does_not_mix_in(tmp_path, monkeypatch):
    for commit, rows in (("old", 1), ("new", 2)):
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", lambda *_, c=commit, **__: f"/snapshots/{c}/config.json"
        )
        path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q"}] * rows)
        run_echo(tmp_path, path, input={"images": []}, job_type=NotesItsCommit, model_={"name": "some/model"})
        assert (manifest(tmp_path / "out")["model_commit"], manifest(tmp_path / "out")["notices"]) == (
            "old",
            ["loaded old"],
        )


def test_of_runs_that_start_together_one_writes(tmp_path):
    together, outcomes = threading.Barrier(4), []

    def contend(name):
        together.wait()
        try:
            with lock.locked(Output(str(tmp_path)), name):
                outcomes.append("wrote")
                deadline = time.monotonic() + 20
                while len(outcomes) < 4 and time.monotonic() < deadline:
                    time.sleep(0.05)
        except UsageError:
            outcomes.append("refused")

    threads = [threading.Thread(target=contend, args=(name,)) for name in "abcd"]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert sorted(outcomes) == ["refused", "refused", "refused", "wrote"]


def test_a_lock_from_another_machine_holds_while_it_is_renewed_and_its_stalled_owner_cannot_write(
    tmp_path, monkeypatch
):
    output = Output(str(tmp_path))
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2)
    monkeypatch.setattr(lock, "_machine", lambda: os.urandom(8).hex())
    with lock.locked(output, "first"), pytest.raises(UsageError, match="another run"), lock.locked(output, "second"):
        pass
    monkeypatch.setattr(lock, "LEASE_SECONDS", 600)
    with lock.locked(output, "stalled") as stalled:
        time.sleep(0.2)
        monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
        with lock.locked(output, "next") as taken_over:
            taken_over.write("a", b"next")
            with pytest.raises(RunFailedError, match="lock"):
                stalled.write("a", b"stalled")
    assert output.read("a") == b"next"


@pytest.mark.filterwarnings("ignore:The serialized size of your read function")
def test_a_file_with_more_rows_than_fit_a_small_ray_task_is_read(ray_cluster, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", ({"id": n, "question": "q"} for n in range(70_000)))
    config = make_config(path=path, output=tmp_path / "out")
    source = graph._Source(make_job(config, None, EchoJob), survey(config).work, 4)
    with ray.data.DataContext.current(graph._context()):
        first = ray.data.read_datasource(source, override_num_blocks=1).take_batch(1, batch_format="pyarrow")
    assert [record.id for record in Block.from_arrow(first).records] == ["0", "1", "2", "3"]


def test_the_driver_keeps_no_statistics_on_each_block(ray_cluster, tmp_path, monkeypatch):
    def alive():
        gc.collect()
        return sum(type(item).__name__ == "BlockStats" for item in gc.get_objects())

    before, counts, flush = alive(), [], Sink.flush
    monkeypatch.setattr(Sink, "flush", lambda *given: counts.append(counts or alive()) or flush(*given))
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": f"q{n}"} for n in range(100)])
    assert run_echo(tmp_path, path, executor="ray", resources={"block_rows": 1}).done == 100
    assert counts[0] - before < 100  # Ray would have 400
