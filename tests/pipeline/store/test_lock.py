"""One run at a time writes to a folder."""

import os
import threading
import time

import pytest

from pipeline.errors import RunFailedError
from pipeline.store import lock
from pipeline.store.files import Output
from stages.core.errors import UsageError
from tests.support.clusters import wait_for


@pytest.mark.parametrize("store", ["is a disk", "honours the condition", "ignores it", "refuses it"])
def test_of_runs_that_start_together_one_writes(tmp_path, s3, store, monkeypatch, capsys):
    together, outcomes, leases = threading.Barrier(4), [], set()
    output = Output(str(tmp_path) if store == "is a disk" else f"s3://bucket/{tmp_path.name}")

    def refuses(method, path):
        leases.update([path] * (method == "PUT" and path.endswith(".json")))
        return store == "refuses it" and method == "PUT" and path.endswith("/claim") and "NotImplemented"

    monkeypatch.setattr(s3, "refuses", refuses)
    monkeypatch.setattr(s3, "has_conditions", store != "ignores it")

    def contend():
        together.wait()
        try:
            with lock.locked(output):
                outcomes.append("wrote")
                deadline = time.monotonic() + 20
                while len(outcomes) < 4 and time.monotonic() < deadline:
                    time.sleep(0.05)
        except UsageError:
            outcomes.append("refused")

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert sorted(outcomes) == ["refused", "refused", "refused", "wrote"]
    assert output.listing(".locks") == {}
    assert store != "honours the condition" or len(leases) == 1
    assert ("no conditional write" in capsys.readouterr().err) == (store == "refuses it")


def test_a_claim_that_a_killed_run_left_is_cleared_and_a_users_file_is_not(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
    (output := Output(f"s3://bucket/{tmp_path.name}")).write(".locks/claim", f".locks/{'0' * 32}.json".encode())
    with lock.locked(output) as held:
        assert output.read(".locks/claim").decode() == held.lease
    output.write(".locks/claim", b"mine")
    with pytest.raises(UsageError, match="not panscan's"), lock.locked(output):
        pass
    assert output.read(".locks/claim") == b"mine"


def test_a_lock_from_another_machine_holds_while_it_is_renewed_and_its_stalled_owner_cannot_write(
    tmp_path, monkeypatch
):
    output = Output(str(tmp_path))
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2)
    monkeypatch.setattr(lock, "_machine", lambda: os.urandom(8).hex())
    with lock.locked(output), pytest.raises(UsageError, match="another run"), lock.locked(output):
        pass
    monkeypatch.setattr(lock, "LEASE_SECONDS", 600)
    with lock.locked(output) as stalled:
        time.sleep(0.2)
        monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
        with lock.locked(output) as taken_over:
            taken_over.write("a", b"next")
            with pytest.raises(RunFailedError, match="lock"):
                stalled.write("a", b"stalled")
    assert output.read("a") == b"next"


def test_a_lease_that_is_lost_during_its_renewal_does_not_come_back(tmp_path, monkeypatch):
    output, write, renewals = Output(str(tmp_path)), Output.write, []

    def after_a_takeover(self, name, content):
        if threading.current_thread().name == "lease":
            output.remove(stalled.lease)
        write(self, name, content)
        renewals.append(name)

    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)
    with lock.locked(output) as stalled:
        monkeypatch.setattr(Output, "write", after_a_takeover)
        wait_for(lambda: renewals)
        assert lock.holder_of(output) is None
        with pytest.raises(RunFailedError, match="lock"):
            stalled.write("a", b"stalled")
