"""Stopping a job whose rows all fail for one cause."""

import threading
import time

import pytest

from pipeline.errors import RunFailedError
from tests.support.jobs.echo import run_echo, write_jsonl


def test_a_job_stops_early_when_a_server_is_down(tmp_path, server, executor):
    def down(handler):
        time.sleep(0.02)
        handler.reply(503)

    server.routes |= {f"/{n}": down for n in range(5000)}
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q", "image": f"{server.url}/{n}"} for n in range(5000)])
    with pytest.raises(RunFailedError, match=r"last 200 rows failed in fetch: http_503"):
        run_echo(tmp_path, path, executor=executor, fetch={"retries": 0})
    assert len(server.requests) < 2000
    assert not [thread for thread in threading.enumerate() if "StreamingExecutor" in thread.name]
