"""The continuous-batching engine against transformers' `generate`."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
import torch
from PIL import Image

from stages.core.errors import RowError
from stages.engines.transformers import engine as engine_module
from stages.engines.transformers.batching import continuous
from stages.engines.transformers.batching.runner import Runner
from stages.engines.transformers.model.attention import UnsupportedError
from tests.support import oracle
from tests.support.agreement import check_against_generate
from tests.support.chats import PHOTOS, as_row, generated_chats, image, picture, turn
from tests.support.families import SMOLVLM
from tests.support.harness import Harness, completions

CHAT = [turn("user", image(picture(1)), "what is this")]


@pytest.fixture
def prefills_mid_decode(monkeypatch):
    """Notes each prefill that joins rows which are already decoding."""
    seen, prefill = [], Runner.prefill

    def watched(self, sequences, width):
        seen.extend(sequence.request.id for sequence in sequences if sequence.slot >= len(sequences))
        return prefill(self, sequences, width)

    monkeypatch.setattr(Runner, "prefill", watched)
    return seen


@pytest.fixture
def no_fast_path(monkeypatch):
    def refuse(*_):
        raise UnsupportedError("the test says so")

    monkeypatch.setattr(engine_module, "fast_runner", refuse)


@pytest.mark.parametrize("resources", [{"max_batch": 3}, {"kv_cache_gb": 0.001}], ids=["few slots", "little memory"])
def test_gemma_rows_that_arrive_mid_decode_get_the_tokens_of_generate(checkpoint, prefills_mid_decode, resources):
    limits = [40, 3, 17, 1, 25, 60, 9, 30] * 2
    readings = check_against_generate(checkpoint("gemma3"), generated_chats(16), limits, resources)
    assert readings.notices == []
    assert len(prefills_mid_decode) >= 5


@pytest.mark.real_weights
@pytest.mark.slow
def test_smolvlm_rows_that_arrive_mid_decode_get_the_tokens_of_generate(prefills_mid_decode):
    cat, rocket = (Image.open(PHOTOS / name).convert("RGB") for name in ("cat.jpg", "rocket.jpg"))
    chats = [
        [turn("user", image(cat), "Describe this photo.")],
        [turn("user", "Say hello.")],
        [turn("user", "One:", image(rocket), "Two:", image(cat), "Which has an animal?")],
        [
            turn("user", "Here is a list: " + "apples, pears, " * 120),
            turn("assistant", "OK."),
            turn("user", "Sum it up."),
        ],
    ]
    readings = check_against_generate(SMOLVLM, chats, [40, 4, 12, 16], {"max_batch": 2}, do_image_splitting=False)
    assert readings.notices == []
    assert prefills_mid_decode


def test_the_fallback_gets_the_tokens_of_generate_and_says_that_it_ran(checkpoint, no_fast_path):
    readings = check_against_generate(checkpoint("gemma3"), generated_chats(12), [12, 3, 20] * 4, {})
    assert "through `generate`" in readings.notices[0]


def test_on_a_slow_device_rows_end_while_others_still_wait_for_their_prefill(checkpoint, monkeypatch):
    limits, added, ended = [3] * 6, [], []
    batching = continuous.ContinuousBatching
    add, step, prefill = batching.add, batching.step, Runner.prefill

    def once_all_are_there(self):
        self._scheduler.prefill_rows = 1
        if len(added) == len(limits):
            step(self)

    def taking_20_seconds(self, sequences, width):
        if added:
            ended.append(sum(sequence.done.done() for sequence in added))
        return prefill(self, sequences, width)

    monkeypatch.setattr(batching, "add", lambda self, sequence: added.append(sequence) or add(self, sequence))
    monkeypatch.setattr(batching, "step", once_all_are_there)
    monkeypatch.setattr(Runner, "prefill", taking_20_seconds)
    monkeypatch.setattr(continuous, "monotonic", lambda: 20 * len(ended))
    readings = check_against_generate(checkpoint("gemma3"), generated_chats(6), limits, {})
    assert ended == [0, 0, 2, 2, 4, 4]
    assert "steps_with_full_kv_cache" not in readings.counts


def test_the_image_matters_to_the_small_gemma(checkpoint):
    harness = Harness(checkpoint("gemma3"), generation={"max_new_tokens": 12})
    rows = [as_row([turn("user", image(picture(seed)), "what is this")]) for seed in (1, 2)]
    first, second = completions(harness.answer([harness.record(row) for row in rows]))
    assert first != second
    assert len(set(first)) > 4


def test_repetition_penalty_is_that_of_generate(checkpoint):
    name = checkpoint("gemma3")
    harness = Harness(name, generation={"max_new_tokens": 40})
    chats = generated_chats(3)
    records = [harness.record(as_row(chat), repetition_penalty=1.6) for chat in chats] + [
        harness.record(as_row(chats[0]))
    ]
    *penalised, plain = completions(harness.answer(records))
    assert penalised == [oracle.completion(name, oracle.inputs(name, c), 40, repetition_penalty=1.6) for c in chats]
    assert plain != penalised[0]


def sampled(name, ids, **settings):
    harness = Harness(name, generation={"max_new_tokens": 16, "temperature": 1.0} | settings)
    return dict(zip(ids, completions(harness.answer([harness.record(as_row(CHAT), i) for i in ids])), strict=True))


def test_a_rows_random_stream_depends_on_the_seed_and_its_id_alone(checkpoint, request):
    name = checkpoint("gemma3")
    together = sampled(name, ["a", "b", "c"])
    assert together["a"] != together["b"]
    assert sampled(name, ["x", "c", "y", "z"])["c"] == together["c"]
    assert sampled(name, ["c"], seed=1)["c"] != together["c"]
    request.getfixturevalue("no_fast_path")
    assert sampled(name, ["c", "a"])["c"] == together["c"]


@pytest.mark.parametrize("settings", [{"top_k": 4}, {"top_p": 0.3}, {"top_k": 8, "top_p": 0.7}, {}])
def test_sampling_follows_the_distribution_that_generate_samples_from(checkpoint, settings):
    name, draws = checkpoint("gemma3"), 1500
    chat = [turn("user", "what")]
    settings = {"temperature": 0.6, "top_k": 0} | settings
    scores = oracle.model(name).generate(
        **oracle.inputs(name, chat), max_new_tokens=1, do_sample=True, output_scores=True, return_dict_in_generate=True,
        **settings,
    ).scores  # fmt: skip
    expected = scores[0][0].softmax(-1)
    harness = Harness(name, generation={"max_new_tokens": 1} | settings)
    one = harness.record(as_row(chat))
    records = [replace(one, request=replace(one.request, id=str(n))) for n in range(draws)]
    seen = Counter(tokens[0] for tokens in completions(harness.answer(records)))
    shares = torch.tensor([seen[token] / draws for token in range(len(expected))])
    assert shares[expected == 0].sum() == 0
    assert ((shares - expected).abs() <= 4 * (expected / draws).sqrt() + 2 / draws).all()


def test_a_row_that_the_cache_cannot_hold_fails_alone(checkpoint):
    harness = Harness(checkpoint("gemma3"), resources={"kv_cache_gb": 0.0001}, generation={"max_new_tokens": 4})
    long, short = harness.answer([harness.record(as_row([turn("user", words)])) for words in ("cat " * 500, "cat")])
    assert "resources.kv_cache_gb" in long.failure.message
    assert short.reply


def test_a_row_whose_logits_overflow_fails_alone_and_spoils_no_later_row(checkpoint):
    name = checkpoint("gemma3")
    harness = Harness(name, resources={"max_batch": 2}, generation={"max_new_tokens": 6})
    bad = harness.record(as_row([turn("user", image(picture(5)), "cat " * 50)])).request
    chats = [[turn("user", "dog")], [turn("user", "dog " * 40)]]

    async def run(engine):
        with pytest.raises(RowError, match="not finite"):
            await engine.generate(replace(bad, levels=bad.levels * float("inf")))
        return await asyncio.gather(*map(engine.generate, requests))

    requests = [harness.record(as_row(chat)).request for chat in chats]
    with harness.engine() as engine:
        replies = asyncio.run(run(engine))
    assert [r.completion_token_ids for r in replies] == [
        oracle.completion(name, oracle.inputs(name, c), 6) for c in chats
    ]


def test_a_bug_in_the_engine_reaches_every_caller(checkpoint, monkeypatch):
    harness = Harness(checkpoint("gemma3"))
    request = harness.record(as_row(CHAT)).request
    monkeypatch.setattr(Runner, "move", lambda *_: 1 / 0)
    with harness.engine() as engine:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                asyncio.run(engine.generate(request))
