"""A server or an image store that is down for a while, URLs that hang, and stages that do."""

import asyncio
import json
import threading
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

import panscan
from pipeline.errors import RunFailedError
from pipeline.execute.ray.actors.heartbeats import Beat, Process, Supervisor
from pipeline.store import lock
from stages.core.meter import Meter, Status
from stages.io.outage import OutageError
from stages.media.fetch import Fetch, FetchOptions
from tests.support.chat_server import PATH, says
from tests.support.clusters import wait_for
from tests.support.command import invoke
from tests.support.jobs.echo import Echo, EchoWorker, manifest, questions, run_echo, stored, write_jsonl
from tests.support.jobs.interruptions import killed_at, run_local
from tests.support.models.chats import encoded, picture
from tests.support.models.harness import composed, make_config
from tests.support.servers import status

PNG = encoded(picture(0))
QUICK = {"retries": 1, "backoff": 0.01, "per_host": 2}


def down_after(count, route, is_down):
    """A route that serves so many requests, and then none for as long as `is_down(seconds since)`."""
    served, since = [], []

    def answer(handler):
        if len(served) >= count and not since:
            since.append(time.monotonic())
        if since and is_down(time.monotonic() - since[0]):
            return handler.reply(503)
        served.append(handler.path)
        return route(handler)

    return answer


def images(folder, server, route, count=20):
    server.routes |= {f"/{n}": route for n in range(count)}
    return write_jsonl(folder / "rows.jsonl", [{"question": "q", "image": f"{server.url}/{n}"} for n in range(count)])


def test_an_outage_of_the_image_store_pauses_the_job_and_one_bad_address_does_not(tmp_path, server, executor):
    path = images(tmp_path, server, down_after(5, status(200, PNG), lambda seconds: seconds < 2))
    server.routes["/19"] = status(503)
    result = run_echo(tmp_path, path, fetch=QUICK, executor=executor, stop_after_failures=5)
    assert (result.done, result.errors) == (19, {"fetch: http_503": 1})
    assert any("was down (HTTP 503" in notice for notice in manifest(tmp_path / "out")["notices"])


def test_an_outage_that_lasts_stops_the_job_with_no_row_blamed(tmp_path, server):
    path = images(tmp_path, server, down_after(5, status(200, PNG), lambda _: True))
    with pytest.raises(RunFailedError, match=r"^http://\S+ has been down for 0\.01 minute.*outage_minutes"):
        run_echo(tmp_path, path, fetch=QUICK, resources={"outage_minutes": 0.01})
    assert (len(stored(tmp_path / "out")) >= 5, stored(tmp_path / "out", "errors")) == (True, {})


def test_an_outage_that_lasted_is_forgotten_once_the_store_is_back(server):
    fetch = Fetch(FetchOptions(retries=0), Meter(), outage_minutes=0.001)
    records = [composed({"question": "q", "image": f"{server.url}/{n}"}) for n in range(3)]

    async def run():
        server.routes["/0"] = PNG
        await fetch(records[0])
        server.routes |= {"/0": status(503), "/1": status(503), "/2": PNG}
        with pytest.raises(OutageError):
            await fetch(records[1])
        await fetch(records[2])
        await fetch.close()

    asyncio.run(run())
    assert records[2].media[0].data == PNG


def test_status_follows_a_job_through_an_outage_of_its_server_to_its_end(tmp_path, server, monkeypatch):
    def state():
        return json.loads(invoke("status", tmp_path / "out", "--json").stdout)

    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
    monkeypatch.setattr("pipeline.execute.choosing.chatter_to", lambda _: nullcontext())
    is_back, results = threading.Event(), []
    server.routes[PATH] = down_after(6, says(), lambda _: not is_back.is_set())
    served = {
        "model_": {"engine": "openai", "base_url": f"{server.url}/v1"},
        "resources": {"request_retries": 0, "concurrency": 1},
    }
    config = make_config("m", questions(tmp_path, 20), tmp_path / "out", **served)
    (thread := threading.Thread(target=lambda: results.append(panscan.run(config)))).start()
    try:
        found = wait_for(lambda: (now := state()).get("phase", "").startswith("paused") and now, seconds=30)
    finally:
        is_back.set()
        thread.join()
    assert [found[name] for name in ("state", "done", "failed", "left")] == ["running", 5, 0, 15]
    assert (results[0].done, state()["state"], state()["left"]) == (20, "finished", 0)


def test_status_tells_a_dead_run_and_counts_what_it_committed(tmp_path):
    with killed_at(30, tmp_path / "out"):
        run_local(tmp_path, questions(tmp_path, 40), failing=["0"])
    shown, done = invoke("status", tmp_path / "out"), len(stored(tmp_path / "out"))
    assert (shown.returncode, "out: dead" in shown.stdout, "1 generate: http_503" in shown.stdout) == (1, True, True)
    assert f"Of 40 row(s): {done} done, 1 failed, {39 - done} left." in shown.stdout


def test_run_prints_one_line_of_json_however_it_ends(tmp_path, server):
    server.routes[PATH] = says("q0")
    job = [f"input.path={questions(tmp_path, 2)}", f"output.path={tmp_path}/out", "model.name=m", "model.engine=openai"]
    job += [f"model.base_url={server.url}/v1", "evaluation={reference: question, metrics: exact_match}", "--json"]
    found = json.loads(invoke("run", *job).stdout)
    assert (found["ok"], found["done"], found["scores"]) == (True, 2, {"exact_match": 0.5})
    assert json.loads(invoke("run", *job, "nonsense=1").stdout)["error"].startswith("unknown key")


def test_urls_that_hang_give_up_their_connections_to_the_others(server):
    release = threading.Event()
    server.routes |= {f"/{n}": (lambda _: release.wait()) if n % 10 == 5 else PNG for n in range(60)}
    fetch = Fetch(FetchOptions(per_host=2, concurrency=2), meter := Meter())

    async def run():
        records = [composed({"question": "q", "image": f"{server.url}/{n}"}) for n in range(60)]
        tasks = [asyncio.create_task(fetch(record)) for record in records]
        try:
            await asyncio.wait_for(asyncio.gather(*(task for n, task in enumerate(tasks) if n % 10 != 5)), 30)
            return meter.status.stragglers
        finally:
            release.set()
            await fetch.close()

    assert 5 <= asyncio.run(run()) <= 6


class HangingJob(EchoWorker):
    """The row 3 hangs its stage once, until a file lets it go."""

    def hang(self, stage, record):
        folder = Path(self.engine_settings.checkpoint.name).parent
        if record.id == "3" and (order := folder / f"hang in {stage}").exists():
            order.unlink()
            wait_for((folder / "let go").exists)

    def cpu_stages(self, meter):
        (hanging := partial(self.hang, "decode")).name = "decode"
        return [hanging, *super().cpu_stages(meter)]

    def engine(self, plan, meter):
        async def answer(record):
            await asyncio.to_thread(self.hang, "generate", record)
            await Echo()(record)

        answer.name = "generate"
        return answer


@pytest.mark.ray
def test_a_hung_decoder_and_a_hung_engine_are_replaced_and_named_and_their_rows_done_again(tmp_path):
    for stage in ("decode", "generate"):
        (tmp_path / f"hang in {stage}").touch()
    result = run_echo(
        tmp_path, questions(tmp_path, 20), worker_type=HangingJob, executor="ray", resources={"hang_minutes": 0.15}
    )
    said = " ".join(manifest(tmp_path / "out")["notices"])
    assert (result.done, len(stored(tmp_path / "out"))) == (20, 20)
    assert ("A preprocess actor (process" in said, "on the row 3" in said, "A generate actor" in said) == (
        True,
        True,
        True,
    )


@pytest.mark.ray
def test_a_job_whose_actor_never_starts_stops_and_one_whose_actors_only_wait_goes_on(monkeypatch):
    monkeypatch.setattr("pipeline.execute.ray.actors.heartbeats._MINUTES_TO_START", 0)
    idle = {Process("fetch", "node", 1, 0): Beat(Status(), 0)}
    whole, short = (Supervisor(0.005, {"fetch": size}) for size in (1, 2))
    with pytest.raises(RunFailedError, match="a fetch actor has not started"):
        for number in range(200):
            for supervisor in (whole, short):
                assert supervisor.note({process: beat._replace(sign=number) for process, beat in idle.items()}) == []
            time.sleep(0.02)
    assert supervisor is short


def test_a_local_run_that_hangs_stops_with_its_rows_kept_and_the_next_would_use_ray(tmp_path):
    (tmp_path / "hang in decode").touch()
    try:
        with pytest.raises(RunFailedError, match="a stage hung: it made no progress on the row 3"):
            run_echo(tmp_path, questions(tmp_path, 9), worker_type=HangingJob, resources={"hang_minutes": 0.02})
    finally:
        (tmp_path / "let go").touch()
    assert (sorted(stored(tmp_path / "out")), manifest(tmp_path / "out")["engine_died"]) == (["0", "1", "2"], True)
