"""Servers that drop images, with the counts of Ollama 0.24 and `transformers serve`, and others that only seem to."""

import pytest

from stages.core.errors import UsageError
from stages.engines.openai.messages import parts_of
from tests.support.chat_server import ASK, PATH, is_trial, refuses, says
from tests.support.models.chats import encoded, picture
from tests.support.servers import in_turn

ROW = ASK | {"image": encoded(picture(0))}


def model(image_tokens, sees):
    def route(handler):
        parts = parts_of(handler.body["messages"][0])
        tokens = sum(len(part["text"].split()) if "text" in part else image_tokens for part in parts)
        return says(str(hash(str(parts))) if sees else "fine", usage=(8 + tokens, 1))(handler)

    return route


@pytest.mark.parametrize("image_tokens", [0, 7])
@pytest.mark.parametrize("question", ["q", "Two words", "word " * 100], ids=["short", "as long as the trial", "long"])
def test_a_server_that_drops_images_stops_the_job_and_no_row_gets_a_reply(ask, server, image_tokens, question):
    ask(route := model(image_tokens, sees=False), trial=route)
    records = [ask.harness.record(ROW | {"question": question}, str(n)) for n in range(5)]
    with pytest.raises(UsageError, match="drops images"):
        ask.harness.answer(records)
    assert [record.reply for record in records] == [None] * 5


@pytest.mark.parametrize(
    ("route", "row", "checks"),
    [
        pytest.param(model(64, sees=False), ROW, 2, id="it counts an image's tokens"),
        pytest.param(model(1, sees=True), ROW, 3, id="only its replies depend on the image"),
        pytest.param(says(), ROW, 1, id="its count never changes"),
        pytest.param(says(usage=None), ROW, 0, id="it gives no count"),
        pytest.param(model(0, sees=False), ASK, 0, id="the rows are text"),
    ],
)
def test_any_other_server_is_checked_once_and_its_replies_are_kept(ask, server, route, row, checks):
    assert all(record.reply for record in ask(route, *[row] * 5, trial=route))
    assert len(server.requests[PATH]) == 1 + 5 + checks


def test_the_check_has_no_schema_which_could_make_two_replies_alike(ask):
    def route(handler):
        if "response_format" in handler.body:
            return says('{"choice": "yes"}', usage=(9, 1))(handler)
        assert is_trial(handler)
        return model(1, sees=True)(handler)

    assert ask(route, ROW, trial=route, generation={"choices": ["yes"]})[0].reply.text == "yes"


def test_a_check_that_is_refused_says_so_and_keeps_the_reply(ask):
    (record,) = ask(says(), ROW, trial=in_turn(says(), refuses(400, "no"), says()))
    assert (record.reply.text, "reads images failed" in ask.harness.meter.take().notices[0]) == ("fine", True)
