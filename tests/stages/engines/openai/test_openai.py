"""The openai engine against a mock, for what a real server does not do on request."""

import base64
import io
import json
import os
import tempfile
import threading
import time

import pytest
from PIL import Image

from stages.core.errors import UsageError
from tests.support.chat_server import ASK, KEY, PATH, says
from tests.support.command import invoke
from tests.support.jobs.echo import manifest, stored, write_jsonl
from tests.support.models.chats import PHOTOS, encoded, picture, turn
from tests.support.processes import panscan
from tests.support.servers import in_turn, status


def images_in(body):
    uris = [part["image_url"]["url"] for part in body["messages"][0]["content"] if part["type"] == "image_url"]
    return [base64.b64decode(uri.partition(",")[2]) for uri in uris]


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGB"), ("PNG", "P")])
def test_an_untouched_image_goes_as_its_own_bytes(ask, kind, mode):
    ask(says(), ASK | {"image": (data := encoded(picture(1).convert(mode), kind))})
    assert images_in(ask.bodies[0]) == [data]


def test_other_images_go_upright_on_white_and_with_their_crops(ask):
    (exif := Image.Exif())[0x0112] = 6
    turned, clear = encoded(picture(1, (256, 512)), exif=exif), encoded(Image.new("RGBA", (9, 9)))
    (record,) = ask(says(), ASK | {"images": [turned, clear]}, pan_and_scan={"enabled": True})
    upright = picture(1, (256, 512)).rotate(-90, expand=True)
    wanted = [
        upright,
        upright.crop((0, 0, 256, 256)),
        upright.crop((256, 0, 512, 256)),
        Image.new("RGB", (9, 9), "white"),
    ]
    sent = [Image.open(io.BytesIO(data)) for data in images_in(ask.bodies[0])]
    assert [(one.tobytes(), dict(one.getexif())) for one in sent] == [(one.tobytes(), {}) for one in wanted]
    assert record.prompt == (
        "user: Here is the original image <image> and here are some crops to help you see better <image><image><image>q"
    )


def test_the_request_has_the_key_the_settings_and_the_users_own_fields(ask, server):
    model = {"engine_args": {"max_tokens": None, "max_completion_tokens": 9}}
    ask(
        says(),
        model=model,
        generation={"temperature": 0.5, "top_p": 0.9, "stop": "END"},
        prompt={"system": "Be brief."},
    )
    assert server.requests[PATH][-1]["Authorization"] == f"Bearer {KEY}"
    assert 0 <= ask.bodies[0].pop("seed") < 2**31
    assert ask.bodies[0] == {
        "model": "served",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "q"}],
        "max_completion_tokens": 9,
        "temperature": 0.5,
        "top_p": 0.9,
        "stop": ["END"],
    }


@pytest.mark.parametrize(
    "fault",
    [status(429), status(500), status(529), lambda _: time.sleep(2), lambda handler: handler.connection.close()],
    ids=["429", "500", "529", "time-out", "hang-up"],
)
def test_a_passing_fault_is_tried_again_and_then_fails_its_row_as_retryable(ask, fault):
    resources = {"request_timeout": 1, "request_retries": 1}
    assert ask(in_turn(fault, says()), resources=resources)[0].reply.text == "fine"
    assert (ask(fault, resources=resources)[0].failure.retryable, len(ask.bodies)) == (True, 2)


def test_a_400_fails_its_row_alone_at_once_and_without_the_key(ask):
    refusal = status(400, json.dumps({"error": {"message": f"too long for {KEY}"}}).encode())
    bad, good = ask(lambda h: (refusal if "bad" in str(h.body) else says())(h), {"question": "bad"}, ASK)
    assert (bad.failure.message, bad.failure.retryable) == ("HTTP 400 too long for ***", False)
    assert (good.reply.text, len(ask.bodies)) == ("fine", 2)


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        (status(401, f"bad key {KEY}".encode()), r"refuses the key in OPENAI_API_KEY: HTTP 401 bad key \*\*\*"),
        (status(404), "check model.name and model.base_url"),
        (status(307, Location="/elsewhere"), "check model.name and model.base_url"),
        (status(400, b"no such model"), "a trial request .* no such model"),
        (status(200, b"<html>"), "not a chat completion: <html>"),
    ],
)
def test_what_would_fail_every_row_stops_the_job_before_any_is_sent(ask, trial, message):
    with pytest.raises(UsageError, match=message):
        ask(says(), ASK, ASK, trial=trial)
    assert ask.bodies == []


@pytest.mark.parametrize(
    ("route", "outcome"),
    [
        (says(usage=None), ("fine", "stop", (None, None))),
        (says(None, "length"), ("", "length", (7, 3))),
        (says(finish_reason=None), ("fine", "stop", (7, 3))),
        (says(finish_reason="MAX_TOKENS"), ("fine", "length", (7, 3))),
        (says(None), "no_reply"),
        (says("half", "content_filter"), "no_reply"),
        (status(200, b'{"choices": []}'), "bad_answer"),
    ],
)
def test_odd_answers(ask, route, outcome):
    (record,) = ask(route, resources={"request_retries": 0})
    reply = record.reply
    assert ((reply.text, reply.finish_reason, reply.token_counts) if reply else record.failure.kind) == outcome


@pytest.mark.parametrize(("resources", "most"), [({}, 64), ({"concurrency": 5}, 5)])
def test_as_many_requests_are_in_flight_as_allowed(ask, resources, most):
    together, flying, counts = threading.Barrier(most, timeout=60), set(), []

    def meet(handler):
        flying.add(handler)
        together.wait()
        counts.append(len(flying))
        together.wait()
        flying.remove(handler)
        says()(handler)

    assert all(record.reply for record in ask(meet, *[ASK] * 2 * most, resources=resources))
    assert max(counts) == most


def test_the_rate_limit_holds_requests_back(ask):
    start = time.monotonic()
    ask(says(), *[ASK] * 10, resources={"requests_per_minute": 600})
    assert time.monotonic() - start >= 1


def test_structure_and_log_probabilities_are_asked_for_and_checked(ask):
    good = says('{"choice": "no"}', logprobs={"content": [{"logprob": -1}, {"logprob": -2}]})
    settings = {"generation": {"choices": ["yes", "no"], "logprobs": True}}
    reply = ask(good, trial=good, **settings)[0].reply
    assert (reply.text, reply.mean_logprob) == ("no", -1.5)
    assert ask.bodies[0]["response_format"]["json_schema"]["schema"]["properties"]["choice"]["enum"] == ["yes", "no"]
    assert ask(says('{"choice": "maybe"}'), trial=good, **settings)[0].failure.kind == "not_structured"
    with pytest.raises(UsageError, match=r"did not enforce generation\.choices"):
        ask(good, **settings)


def test_a_second_try_has_its_own_sampling_and_is_kept_only_if_it_ends(ask):
    settings = {"generation": {"second_try": {"temperature": 0.9}}}
    better = ask(in_turn(says("one", "length"), says("two")), **settings)[0].reply
    assert (better.text, better.tries, [body["temperature"] for body in ask.bodies]) == ("two", 2, [0, 0.9])
    assert ask(in_turn(says("one", "length"), says("two", "length")), **settings)[0].reply.text == "one"


def test_a_chat_that_would_have_to_be_continued_fails(ask):
    (record,) = ask(says(), {"messages": [turn("user", "q"), turn("assistant", "It is")]})
    assert "cannot continue" in record.failure.message


def test_a_whole_run_needs_no_model_and_writes_no_key(server, tmp_path):
    server.routes[PATH] = in_turn(says(), status(400, KEY.encode()), says(usage=None))
    rows = [{"id": n, "question": "q", "image": str(PHOTOS / "cat.jpg")} for n in range(3)]
    settings = [f"input.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", f"output.path={(out := tmp_path / 'out')}"]
    settings += ["model.name=not/on-the-hub", "model.engine=openai", f"model.base_url={server.url}/v1"]
    for package in ("torch", "transformers"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('the openai engine must not need this')")
    environment = os.environ | {"MY_KEY": KEY, "PYTHONPATH": str(tmp_path)}
    run = panscan("run", *settings, "model.api_key_env=MY_KEY", env=environment)
    assert (run.returncode, len(stored(out)), len(stored(out, "errors"))) == (0, 2, 1), run.stderr
    with open(f"{tempfile.gettempdir()}/panscan-{manifest(out)['run_id']}.log") as log:
        assert "hunter" not in str([stored(out), stored(out, "errors"), manifest(out), run.stderr, log.read()])
    assert "uncounted tokens" in invoke("show", out, next(iter(stored(out)))).stdout
    assert "user:·<image>q" in panscan("check", *settings, env=environment).stdout
