"""A server that cuts a long prompt, as Ollama 0.24 was seen to: whole messages from the front, and then tokens."""

import json

import pytest

from tests.support.chat_server import PATH, says
from tests.support.models.chats import turn
from tests.support.servers import status

CONTEXT = 1024


def loaded(**contexts):
    return json.dumps({"models": [{"name": f"{k}:latest", "context_length": v} for k, v in contexts.items()]}).encode()


def cutting(written=1, context=CONTEXT, **more):
    def route(handler):
        sizes = [4 + len(message["content"].split()) for message in handler.body["messages"]]
        while len(sizes) > 1 and sum(sizes) > context:
            del sizes[0]
        choices, usage = (
            [{"message": {"content": "fine"}}],
            {"prompt_tokens": min(sum(sizes), context), "completion_tokens": written},
        )
        return status(200, json.dumps({"choices": choices, "usage": usage} | more).encode())(handler)

    return route


def chat(*lengths):
    return {"messages": [turn(("user", "assistant")[n % 2], "a " * words) for n, words in enumerate(lengths)]}


@pytest.mark.parametrize("marks", [{"system_fingerprint": "fp_ollama"}, {}], ids=["Ollama", "behind a proxy"])
@pytest.mark.parametrize(
    ("lengths", "is_cut"),
    [([5], False), ([900], False), ([1019], False), ([1030], True), ([400, 1, 5], False), ([1030, 1, 5], True)],
)
def test_a_prompt_that_the_server_cut_fails_its_row(ask, server, marks, lengths, is_cut):
    server.routes["/api/ps"] = loaded(served=CONTEXT)
    (record,) = ask(cutting(**marks), chat(*lengths), trial=cutting(**marks))
    assert (record.failure.kind if record.failure else record.reply.text) == ("too_long" if is_cut else "fine")


@pytest.mark.parametrize(
    ("contexts", "written", "is_cut"),
    [
        ({"served": CONTEXT}, 21, False),
        ({"served": CONTEXT}, 22, True),
        ({"another": 512, "served": CONTEXT}, 21, False),
        ({"another": 8192, "Served": CONTEXT}, 22, True),
        ({"another": 512}, 5000, False),
    ],
)
def test_a_reply_that_pushed_its_prompt_out_of_the_context_fails_its_row(ask, server, contexts, written, is_cut):
    server.routes["/api/ps"] = loaded(**contexts)
    (record,) = ask(cutting(written, system_fingerprint="fp_ollama"), chat(1000))
    assert (record.failure.kind if record.failure else record.reply.text) == ("too_long" if is_cut else "fine")


@pytest.mark.parametrize(("lengths", "is_cut"), [([400, 1, 5], False), ([900, 1, 5], True)])
def test_a_context_of_2048_may_hide_a_lower_one(ask, server, lengths, is_cut):
    server.routes["/api/ps"] = loaded(served=2048)
    (record,) = ask(cutting(context=512, system_fingerprint="fp_ollama"), chat(*lengths))
    assert (record.failure.kind if record.failure else record.reply.text) == ("too_long" if is_cut else "fine")


def test_short_prompts_cost_no_second_request(ask, server):
    route = cutting(system_fingerprint="fp_ollama")
    ask(route, chat(5), chat(200), trial=route)
    assert len(server.requests[PATH]) == 3


def test_a_server_whose_count_never_changes_is_not_taken_to_cut(ask):
    assert (ask(says(), chat(3000))[0].reply.text, len(ask.bodies)) == ("fine", 1)
