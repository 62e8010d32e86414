"""An object store that goes away: moto's server, behind a link that is cut. tests/infra/ has the real servers."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from pipeline.errors import RunFailedError
from pipeline.execute.signals import Signals
from pipeline.run import run_as
from pipeline.store import lock
from pipeline.store.files import Output
from pipeline.store.outages import StoreDownError, waiting_for_stores
from stages.core.meter import Meter
from stages.io import patience
from stages.io.address import locate
from tests.support.clusters import wait_for
from tests.support.jobs.echo import EchoWorker, echo_config, run_echo, stored, write_jsonl
from tests.support.models.chats import encoded, picture
from tests.support.paths import ROOT
from tests.support.stores import Link

ROWS = b'{"id": 1, "question": "q"}\n'


@pytest.fixture
def link(s3, monkeypatch):
    """The client tries just once by itself."""
    monkeypatch.setattr(patience, "QUIET_SECONDS", 0.5)
    monkeypatch.setattr(patience, "PROBE_SECONDS", 2)
    monkeypatch.setattr(type(s3.files), "retries", 1)
    with Link(s3.port) as link:
        options = {"endpoint_url": link.url, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield link
    s3.refuses = lambda *_: None


@pytest.fixture
def output(link, tmp_path):
    return Output(f"s3://bucket/{tmp_path.name}")


def is_waiting():
    return patience.has_waited_within(0.5)


@pytest.mark.parametrize(
    ("moment", "fault"),
    [
        pytest.param(r"^PUT \S+claim", "busy", marks=pytest.mark.long),
        pytest.param(r"^GET \S+rows.jsonl ", "refuses", marks=pytest.mark.long),
        (r"^GET \S+index/input-", "busy"),
        pytest.param(r"^PUT \S+part-", "hangs", marks=pytest.mark.long),
        pytest.param(r"^DELETE \S+staged", "refuses", marks=pytest.mark.long),
    ],
)
def test_a_job_waits_for_its_store_or_fails_in_one_line(s3, link, output, tmp_path, capfd, moment, fault):
    s3.files.pipe_file(rows := f"{output.address}-in/rows.jsonl", ROWS)
    link.cut_at(moment, fault)
    with pytest.raises(RunFailedError, match=r"^s3://bucket has been down for 0\.01 minute\(s\) \(resources"):
        run_as(EchoWorker, echo_config(tmp_path, rows, output=f"{output}-0", resources={"outage_minutes": 0.01}))
    link.mend()
    link.cut_at(moment, fault)
    capfd.readouterr()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: (wait_for(is_waiting), link.mend()))
        result = run_echo(tmp_path, rows, output=output.address)
    assert (result.done, result.failed) == (1, 0)
    assert "Waiting up to 15 minute(s) (resources.outage_minutes) for it.\n" in (said := capfd.readouterr().err)
    assert "s3://bucket is back." in said


@pytest.mark.parametrize("change", ["write", "move", "remove"])
def test_a_change_that_has_waited_is_not_made_if_the_lock_was_taken_over_meanwhile(s3, link, output, change):
    s3.files.pipe({f"{output.address}/a": b"theirs", f"{output.address}/b": b"mine"})
    arguments = {"write": ("a", b"mine"), "move": ("b", "a"), "remove": ("a",)}[change]
    with waiting_for_stores(5), lock.locked(output) as held, ThreadPoolExecutor(1) as thread:
        link.cut_at(r"^(PUT|DELETE) \S+/a ", "hangs")
        changing = thread.submit(getattr(held, change), *arguments)
        wait_for(lambda: any(watch._failing for watch in patience.in_force().watches.values()))  # it was dropped
        s3.files.rm_file(f"{output.address}/{held.lease}")
        link.mend()
        with pytest.raises(RunFailedError, match="its lock on"):
            changing.result()
    assert s3.files.cat_file(f"{output.address}/a") == b"theirs"


@pytest.mark.parametrize("is_deferred", [False, True])
def test_ctrl_c_ends_the_wait_of_a_thread_that_the_main_one_waits_for(link, output, is_deferred):
    with pytest.raises(KeyboardInterrupt), Signals() as signals, waiting_for_stores(5), ThreadPoolExecutor() as threads:
        output.write("a", b"")
        if is_deferred:
            signals.defer()
        link.cut_at("^GET", "hangs")
        reading = threads.submit(output.read, "a")
        threads.submit(lambda: (wait_for(is_waiting), os.kill(os.getpid(), signal.SIGINT)))
        reading.result()
    assert str(reading.exception()).startswith("s3://bucket is down")


def test_a_signal_to_a_forked_process_is_none_to_the_run():
    with Signals() as signals, waiting_for_stores(5):
        signals.defer()
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
        assert not patience.in_force().is_stopping()


def test_a_wait_shows_in_the_status_and_counts_as_progress(link, output):
    patience.report_to(meter := Meter())
    with waiting_for_stores(5), ThreadPoolExecutor(1) as thread:
        link.cut_at("^PUT", "refuses")
        writing = thread.submit(output.write, "a", b"")
        wait_for(lambda: meter.status.phase == "paused until s3://bucket is back" and meter.status.progress > 3)
        link.mend()
        writing.result()
    assert meter.status.phase == ""


def test_another_process_that_gets_the_output_waits_as_long(output):
    with waiting_for_stores(7):
        sent = pickle.dumps(output)
    program = "import pickle, sys; from stages.io.patience import in_force; pickle.load(sys.stdin.buffer); "
    program += "print(in_force().minutes)"
    assert subprocess.check_output([sys.executable, "-c", program], input=sent, cwd=ROOT) == b"7\n"
    pickle.loads(sent)
    assert patience.in_force() is None


def test_neither_a_refusal_nor_one_bad_object_is_an_outage(s3, output):
    with waiting_for_stores(5):
        output.write("bad", b"x")
        output.write("good", b"x")
        output.info("good")
        s3.refuses = lambda method, path: path.endswith("/bad") and {"PUT": "AccessDenied"}.get(method, "SlowDown")
        with pytest.raises(PermissionError):
            output.write("bad", b"")
        with pytest.raises(OSError, match="SlowDown"):
            output.read_range("bad", 0, 1)


def test_writes_that_are_throttled_while_reads_pass_wait_and_the_clean_up_does_not_wait_again(s3, output):
    s3.refuses, tries = lambda method, path: method == "PUT" and not tries.append(path) and "SlowDown", []
    with waiting_for_stores(0.02):
        for name in "ab":
            with pytest.raises(StoreDownError, match="SlowDown"):
                output.write(name, b"")
    names = "".join(path[-1] for path in tries)
    assert (names.count("a") > 1, names.count("b")) == (True, 1)


def test_a_file_is_read_on_from_where_it_was_unless_it_has_changed(s3, link, output, monkeypatch):
    monkeypatch.setattr("stages.io.object_store._BLOCK_BYTES", 2)
    output.write("a", b"0123456789abcdef")
    store, path = locate(f"{output.address}/a")
    with waiting_for_stores(5), store.open(path, "rb") as stream:
        assert stream.read(2) == b"01"
        link.cut_at("^GET", "refuses")
        threading.Thread(target=lambda: (wait_for(is_waiting), link.mend())).start()
        assert stream.read(6) == b"234567"
        output.write("a", b"0123456789ABCDEF")
        with pytest.raises(OSError, match="changed while"):
            stream.read()


def test_a_move_keeps_its_source_until_the_copy_is_complete(s3, output, monkeypatch):
    """As Azure may, this store answers at once, with an empty target."""
    output.write("a", b"rows")
    store, root = locate(output.address)

    def copy_later(old, new):
        s3.files.pipe_file(new, b"")
        threading.Thread(target=lambda: (time.sleep(0.5), s3.files.cp_file(old, new))).start()

    monkeypatch.setattr(store, "cp_file", copy_later)
    output.move("a", "b")
    assert s3.files.cat(s3.files.find(root)) == {f"{root}/b": b"rows"}


@pytest.mark.long
def test_no_row_is_blamed_for_an_outage_that_outlasts_its_time_out_or_the_limit(s3, link, output, tmp_path):
    s3.files.pipe_file(image := f"{output}/a.png", encoded(picture(0, (4, 5))))
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"id": 1, "question": "q", "image": image}])
    fetch = {"timeout": 3, "retries": 0}
    link.cut_at(r"a\.png", "refuses")
    with pytest.raises(RunFailedError, match="has been down"):
        run_echo(tmp_path, rows, fetch=fetch, resources={"outage_minutes": 0.1})
    assert stored(tmp_path / "out", "errors") == {}
    link.mend()
    link.cut_at(r"a\.png", "refuses")
    threading.Thread(target=lambda: (wait_for(is_waiting), time.sleep(4), link.mend())).start()
    assert run_echo(tmp_path, rows, fetch=fetch).done == 1
