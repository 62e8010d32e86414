"""Replies to a schema that reach their token limit."""

import pytest

from stages.core.errors import UsageError
from stages.core.generation import GenerationOptions
from stages.engines.openai.schemas import check_start
from tests.support.chat_server import says

SCHEMA = {"json_schema": {"type": "object"}}


@pytest.mark.parametrize("generation", [SCHEMA, {"choices": ["yes", "no"]}])
@pytest.mark.parametrize("text", ["The image is", "the image is", "1. A cat", '```json\n{"a', '{"a": 1} That'])
def test_a_cut_reply_that_is_not_json_fails_its_row_or_the_trial(ask, generation, text):
    ignoring = says(text, "length")
    assert ask(ignoring, trial=says("{", "length"), generation=generation)[0].failure.kind == "not_structured"
    with pytest.raises(UsageError, match="did not enforce"):
        ask(ignoring, trial=ignoring, generation=generation)


@pytest.mark.parametrize("text", ["", " \n```", " \n```json ", '{"a": 1}\n'])
def test_a_reply_that_llama_cpp_cut_inside_its_fence_is_kept(ask, text):
    cut = says(text, "length")
    assert ask(cut, trial=cut, generation=SCHEMA)[0].reply.finish_reason == "length"


def test_json_may_be_cut_anywhere():
    whole = '{\n  "a": [true, false, null, -1.5e+3, 0, {}], "b": "é \\"\\n\\u00e9\\ud83d\\ude00 猫" }\n'
    for end in range(len(whole) + 1):
        check_start(whole[:end], GenerationOptions(**SCHEMA))
