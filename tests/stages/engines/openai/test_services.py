"""Mocks of what OpenAI's and OpenRouter's API references describe."""

import pytest

import pipeline
from stages.core.errors import UsageError
from tests.support.chat_server import ASK, PATH, answers, is_trial, refuses, says
from tests.support.jobs.echo import stored, write_jsonl
from tests.support.models.harness import make_config
from tests.support.servers import in_turn


def reasoning_model(handler):
    if "max_tokens" in handler.body:
        message = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        return refuses(400, message, param="max_tokens")(handler)
    if handler.body.get("temperature", 1) != 1:
        return refuses(400, "Unsupported value: only the default (1) is supported.", param="temperature")(handler)
    if handler.body["max_completion_tokens"] < 50:
        return refuses(400, "Could not finish the message because max_tokens or model output limit was reached.")(
            handler
        )
    return says()(handler)


def test_a_reasoning_model_works_from_a_plain_config_and_the_run_says_what_was_adapted(ask):
    assert ask(reasoning_model, trial=reasoning_model)[0].reply.text == "fine"
    assert [body.keys() - {"model", "messages"} for body in ask.bodies] == [{"max_completion_tokens"}]
    renamed, dropped = ask.harness.meter.take().notices
    assert ("max_completion_tokens" in renamed, "generation.temperature" in dropped) == (True, True)


def test_a_403_fails_one_row_once_the_trial_has_passed_and_the_job_before(ask):
    flagged = refuses(403, "Your input was flagged")
    bad, good = ask(lambda h: (flagged if "bad" in str(h.body) else says())(h), {"question": "bad"}, ASK)
    assert (bad.failure.kind, bad.failure.retryable, good.reply.text) == ("http_403", False, "fine")
    with pytest.raises(UsageError, match="refuses the key"):
        ask(says(), trial=flagged)


@pytest.mark.parametrize(
    "broke",
    [refuses(402, "no credits"), refuses(429, "over quota", type="insufficient_quota"), refuses(200, "x", code=402)],
)
def test_with_no_credit_left_the_job_stops_at_once_and_keeps_its_rows(server, tmp_path, broke):
    route, trials = in_turn(says(), says(), says(), broke), []
    server.routes[PATH] = lambda handler: trials.append(is_trial(handler)) or route(handler)
    path = write_jsonl(tmp_path / "rows.jsonl", [ASK] * 30)
    model = {"engine": "openai", "base_url": f"{server.url}/v1"}
    with pytest.raises(UsageError, match="no credit or quota left"):
        pipeline.run(make_config("served", path, tmp_path / "out", model_=model, resources={"concurrency": 1}))
    assert (trials[:4], len(stored(tmp_path / "out"))) == ([True, False, False, False], 2)
    assert all(trials[4:])  # a row that is ready only as the job stops is held behind a new trial


@pytest.mark.parametrize(
    ("route", "kind", "retryable", "words"),
    [
        (refuses(200, "too long", code=400), "http_400", False, "too long"),
        (refuses(200, "the provider is down"), "http_502", True, "is down"),
        (answers(error={"code": 429, "message": "slow down"}), "http_429", True, "slow down"),
        (answers(finish_reason="content_filter: PROHIBITED_CONTENT"), "no_reply", False, "prohibited_content"),
        (says("It was the best of", "content_filter: RECITATION"), "no_reply", False, "recitation"),
        (says("", "content_filter: RECITATION"), "no_reply", False, "recitation"),
        (says("It was", "a_word_of_next_year"), "no_reply", False, "a_word_of_next_year"),
        (says("It was", native_finish_reason="SAFETY"), "no_reply", False, "SAFETY"),
        (says("It was", content_filter_results={"hate": {"filtered": True}}), "no_reply", False, "hate"),
        (answers(finish_reason="stop", message={"content": "", "refusal": "I can't"}), "no_reply", False, "I can't"),
        (answers(finish_reason="length", message={"refusal": "I can"}), "no_reply", False, "refused: I can"),
        (answers(finish_reason="stop", message={"content": "", "reasoning": "hm"}), "no_reply", False, "hm"),
        (answers(finish_reason="stop", message={"reasoning_content": "hm"}), "no_reply", False, "no answer"),
    ],
)
def test_a_200_that_holds_no_answer_fails_its_row_with_the_cause(ask, route, kind, retryable, words):
    failure = ask(route, resources={"request_retries": 0})[0].failure
    assert (failure.kind, failure.retryable, words in failure.message) == (kind, retryable, True)


def test_a_stop_string_does_not_make_a_filtered_reply_whole(ask):
    assert (
        ask(says("It was. The", "content_filter: RECITATION"), generation={"stop": "."})[0].failure.kind == "no_reply"
    )


def test_marks_that_say_nothing_was_filtered_cost_no_reply(ask):
    marks = {"native_finish_reason": "STOP", "content_filter_results": {"hate": {"filtered": False}}}
    assert ask(answers(finish_reason="stop", message={"content": "a", "refusal": None}, **marks))[0].reply.text == "a"


@pytest.mark.parametrize(
    "second",
    [
        refuses(400, "too hot"),
        refuses(503, "busy"),
        refuses(402, "no credit"),
        says("two", "content_filter"),
        answers(finish_reason="stop", message={"content": "", "reasoning": "hm"}),
    ],
)
def test_a_second_try_that_fails_keeps_the_first_reply(ask, second):
    settings = {"generation": {"second_try": {}}, "resources": {"request_retries": 0, "outage_minutes": 0}}
    reply = ask(in_turn(says("one", "length"), second), **settings)[0].reply
    assert (reply.text, reply.finish_reason, reply.tries) == ("one", "length", 2)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(("content", "reason"), [("a cat", "stop"), (None, "length")])
def test_a_servers_reasoning_is_kept(ask, field, content, reason):
    reply = ask(answers(finish_reason=reason, message={"content": content, field: "fur\n"}))[0].reply
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("fur", content or "", reason)


CLOSED = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (CLOSED, True),
        (CLOSED | {"required": []}, False),
        (CLOSED | {"additionalProperties": True}, False),
        (CLOSED | {"properties": {"a": {"anyOf": [{"type": "string"}, CLOSED | {"required": []}]}}}, False),
    ],
)
def test_a_schema_is_strict_only_where_it_may_be(ask, schema, strict):
    route = says('{"a": "b"}')
    assert ask(route, trial=route, generation={"json_schema": schema})[0].reply.text == '{"a": "b"}'
    assert ask.bodies[0]["response_format"]["json_schema"] == {"name": "reply", "strict": strict, "schema": schema}
