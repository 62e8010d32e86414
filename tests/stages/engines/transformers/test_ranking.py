"""Ranking a row's options by their log-probabilities."""

import pytest

from tests.support.models import oracle
from tests.support.models.chats import encoded, image, picture, turn
from tests.support.models.families import SMOLVLM
from tests.support.models.harness import Harness


@pytest.mark.parametrize(
    "family", ["gemma3", "qwen3-vl", pytest.param(SMOLVLM, marks=[pytest.mark.real_weights, pytest.mark.slow])]
)
def test_options_are_ranked_as_by_a_plain_forward_pass_with_the_image_encoded_once(checkpoint, family):
    name, options = checkpoint(family), ["a dog", "cat", "some red and blue table"]
    processor = {"do_image_splitting": False} if family == SMOLVLM else {}
    harness = Harness(name, model_={"processor": processor}, generation={"rank": "options"})
    row = {"question": "what is this", "image": encoded(picture(1)), "options": options}
    ranked, without = harness.answer([harness.record(row), harness.record(row | {"options": []})])
    asked = [turn("user", image(picture(1)), "what is this")]
    prompt = oracle.inputs(name, asked, **processor)
    wanted = []
    for option in options:
        whole = oracle.prompt_ids(name, [*asked, turn("assistant", option)], **processor)
        wanted.append(sum(oracle.logprobs(name, prompt, whole[prompt["input_ids"].shape[1] :])))
    best = wanted.index(max(wanted))
    assert ranked.reply.option_logprobs == pytest.approx(wanted, abs=2e-3)
    assert ranked.reply.text == f"{'ABC'[best]}. {options[best]}"
    assert (harness.meter.take().counts["tiles_encoded"], without.failure.kind) == (1, "bad_options")
