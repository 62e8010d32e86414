"""Whose failure it is: the row's or the job's."""

import itertools
import json
import time

import pytest

import panscan
from pipeline.errors import RunFailedError
from stages.core.errors import UsageError
from stages.io.outage import OutageError
from tests.support.chat_server import ASK, PATH, is_trial, refuses, says
from tests.support.jobs.echo import questions, stored
from tests.support.models.harness import Harness, make_config
from tests.support.servers import in_turn, status

NO_CREDIT = refuses(400, "Your credit balance is too low to access the API.", type="invalid_request_error")
QUICK = {"request_retries": 0, "outage_minutes": 0.001}


def served(server):
    return {"name": "served", "engine": "openai", "base_url": f"{server.url}/v1"}


@pytest.mark.parametrize(
    ("broke", "words"),
    [
        (NO_CREDIT, "balance is too low"),
        (refuses(403, "Key limit exceeded (total limit)", code=403), "limit exceeded"),
        (status(418, b"Guthaben leer"), "Guthaben leer"),
        (refuses(200, "top up", code=400), "top up"),
        (says("", "billing"), "billing"),
        (refuses(401, "revoked"), "revoked"),
        (refuses(410, "the model is retired"), "retired"),
        (refuses(429, "daily quota"), "daily quota"),
    ],
)
def test_what_fails_row_after_row_and_the_trial_stops_the_job_and_blames_no_row(server, tmp_path, broke, words):
    count = itertools.count()
    server.routes[PATH] = lambda handler: (says() if next(count) <= 10 else broke)(handler)
    sections = {"model_": served(server), "resources": QUICK | {"concurrency": 4}, "retry": "retryable"}
    config = make_config("served", questions(tmp_path, 60), out := tmp_path / "out", **sections)
    with pytest.raises((UsageError, RunFailedError), match=words):
        panscan.run(config)
    assert (len(stored(out)), stored(out, "errors")) == (10, {})
    server.routes[PATH], server.requests[PATH] = says(), []
    assert (panscan.run(config).done, len(server.requests[PATH])) == (60, 1 + 50)


def test_few_rows_go_out_after_the_credit_has(ask):
    with pytest.raises(UsageError, match="no row is at fault"):
        ask(NO_CREDIT, *[ASK] * 100, trial=in_turn(says(), NO_CREDIT), resources={"concurrency": 4})
    assert len(ask.bodies) < 25


def test_the_last_row_is_not_blamed_either(ask):
    with pytest.raises(UsageError, match="no row is at fault"):
        ask(NO_CREDIT, trial=in_turn(says(), NO_CREDIT))


def test_a_reply_that_is_on_its_way_is_kept_and_does_not_vouch_for_the_server(server):
    def route(handler):
        if "slow" not in str(handler.body):
            return NO_CREDIT(handler)
        time.sleep(0.3)
        return says()(handler)

    server.routes[PATH], harness = in_turn(says(), route), Harness("served", model_=served(server))
    slow, other = records = [harness.record({"question": text}, text) for text in ("slow", "other")]
    with pytest.raises(UsageError, match="no row is at fault"):
        harness.answer(records)
    assert (slow.reply.text, other.failure) == ("fine", None)


def test_bad_rows_in_a_row_fail_by_themselves_at_the_price_of_a_few_trials(ask, server):
    records = ask(refuses(400, "the image is too large"), *[ASK] * 100, resources={"concurrency": 4})
    assert {(record.failure.kind, record.failure.retryable) for record in records} == {("http_400", False)}
    assert (len(ask.bodies), len(server.requests[PATH]) <= 110) == (100, True)


def test_rows_that_failed_with_a_trial_are_sent_again_when_it_works(ask):
    (record,) = ask(in_turn(NO_CREDIT, says()), trial=in_turn(says(), refuses(503, "busy"), says()))
    assert record.reply.text == "fine"


@pytest.mark.parametrize(
    "busy",
    [
        status(402, json.dumps({"error": {"message": "wait", "code": 402}}).encode(), Retry_After=0),
        refuses(402, "wait", code=402, metadata={"reason": "in_flight_budget_exhausted"}),
    ],
)
def test_credit_that_other_requests_hold_is_waited_for(ask, busy, monkeypatch):
    monkeypatch.setattr("stages.engines.openai.dispatch._BACKOFF", 0.01)
    assert ask(in_turn(busy, says()), trial=in_turn(busy, says()))[0].reply.text == "fine"


@pytest.mark.parametrize("good_requests", [0, 2])
@pytest.mark.parametrize("broke", [NO_CREDIT, refuses(402, "no credit"), refuses(503, "down")])
def test_a_session_works_again_once_its_server_does(server, broke, good_requests):
    server.routes[PATH] = in_turn(*[says()] * good_requests, broke)
    with panscan.Session(served(server), resources=QUICK) as session:
        with pytest.raises((UsageError, OutageError)):
            session.apply([ASK] * 5)
        server.routes[PATH] = says()
        assert [row["response"] for row in session.apply([ASK] * 5)] == ["fine"] * 5


def test_a_session_works_again_once_its_settings_do(server):
    server.routes[PATH] = lambda h: (says() if h.body.get("max_tokens", 999) < 500 else refuses(400, "too many"))(h)
    with panscan.Session(served(server), generation={"max_new_tokens": 999}) as session:
        with pytest.raises(UsageError, match="too many"):
            session.apply([ASK])
        assert session.apply([ASK], generation={"max_new_tokens": 99})[0]["response"] == "fine"


def test_a_model_that_is_silent_without_an_image_passes_its_trial(server):
    server.routes[PATH] = lambda handler: says(None if is_trial(handler) else "fine")(handler)
    assert panscan.apply([ASK], model=served(server))[0]["response"] == "fine"
