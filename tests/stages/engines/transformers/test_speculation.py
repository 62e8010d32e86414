"""Drafts save steps, and change no reply."""

import json

import pypdfium2
import pytest
from reportlab.pdfgen.canvas import Canvas

from stages.core.generation import GenerationOptions
from stages.core.request import Request
from stages.engines.transformers.scheduler import continuous
from stages.engines.transformers.scheduler.drafts import Drafter
from stages.engines.transformers.scheduler.scheduler import CPU_PACE, GPU_PACE, ScheduledChunk
from stages.engines.transformers.scheduler.sequence import Sequence
from tests.support.models import oracle
from tests.support.models.agreement import with_layers
from tests.support.models.chats import as_row, image, picture, turn
from tests.support.models.families import SMOLVLM
from tests.support.models.harness import Harness, completions

CHATS = [[turn("user", image(picture(seed)), "red cat " * seed + "what")] for seed in range(4)]
LENGTH = 60


@pytest.mark.parametrize("pace", [CPU_PACE, GPU_PACE], ids=["step by step", "a step ahead"])
@pytest.mark.parametrize(
    ("family", "resources"),
    [("gemma3", {"max_batch": 3}), ("qwen2.5-vl", {"kv_cache_gb": 0.00013})],
    ids=["windows", "a penalty and a full cache"],
)
def test_drafts_that_are_partly_wrong_give_the_tokens_of_generate(checkpoint, monkeypatch, family, resources, pace):
    monkeypatch.setattr(continuous, "pace_for", lambda _: pace)
    name = checkpoint(family)
    expected = [oracle.completion(name, oracle.inputs(name, chat), LENGTH) for chat in CHATS]
    harness = Harness(name, resources=resources, generation={"max_new_tokens": LENGTH})
    records = with_layers([harness.record(as_row(chat), str(n)) for n, chat in enumerate(CHATS)], expected)
    assert completions(harness.answer(records)) == expected
    counts = harness.meter.take().counts
    assert counts["drafted_tokens"] > counts["accepted_tokens"] > sum(map(len, expected)) / 4


def test_sampled_replies_and_their_logprobs_are_the_same_with_speculation_off(checkpoint):
    generation = {"max_new_tokens": LENGTH, "temperature": 1.0, "repetition_penalty": 1.3, "logprobs": True}
    off, on = (Harness(checkpoint("llava"), generation=generation, resources={"speculation": s}) for s in (False, True))
    plain = off.answer([off.record(as_row(chat), str(n)) for n, chat in enumerate(CHATS)])
    drafted = on.answer(with_layers([on.record(as_row(c), str(n)) for n, c in enumerate(CHATS)], completions(plain)))
    assert completions(drafted) == completions(plain)
    assert [r.reply.mean_logprob for r in drafted] == pytest.approx([r.reply.mean_logprob for r in plain], abs=1e-4)
    assert "drafted_tokens" not in off.meter.take().counts
    assert on.meter.take().counts["accepted_tokens"] > LENGTH


def drafts_for(drafter, replies, layer, most=256):
    pieces = []
    for reply in replies:
        sequence = Sequence(Request("", [1], GenerationOptions(max_new_tokens=999), text_layer=layer), tokens=[])
        for token in reply:
            sequence.tokens.append(token)
            piece = ScheduledChunk(sequence, 0, len(sequence.tokens), len(sequence.tokens) + 1, True)
            drafter.drafts([piece], most)
        pieces.append(piece)
    return list(drafter.drafts(pieces, most).values())


def test_it_keeps_its_place_in_a_text_layer_that_repeats_itself():
    layer = [2, 3, 10, 11, 12, 13, 14, 15, 16, 2, 3, 20, 21]
    (draft,) = drafts_for(Drafter(CPU_PACE, repr), [[11, 12, 13, 14, 15, 99, 2, 3]], layer)
    assert draft[0] == 20


def test_a_copy_goes_on_after_markup_from_a_word_that_has_lost_its_space():
    words = [*(f" w{n}" for n in range(20)), "<tag>", "w8"]
    drafter = Drafter(CPU_PACE, lambda tokens: words[tokens[0]])
    (draft,) = drafts_for(drafter, [[3, 4, 5, 6, 7, 20, 21]], [8, 2, *range(3, 20)])
    assert draft[:3] == [9, 10, 11]


def test_it_stops_drafting_from_text_that_keeps_missing_and_starts_again_when_it_hits():
    drafter, layer = Drafter(CPU_PACE, repr), [*range(100, 500)]
    assert drafts_for(drafter, [[300]], layer)
    drafts_for(drafter, [layer[::-1]], layer)
    assert not drafts_for(drafter, [[300]], layer)
    drafts_for(drafter, [layer[start : start + 2] for start in range(20, 60)], layer)
    assert drafts_for(drafter, [[300]], layer)


def test_a_fuller_batch_gets_shorter_drafts_and_a_full_one_none():
    layer = [*range(100, 200)]
    alone, crowded = (drafts_for(Drafter(CPU_PACE, repr), [layer[:3]] * rows, layer)[0] for rows in (1, 32))
    assert len(alone) > len(crowded)
    assert not drafts_for(Drafter(GPU_PACE, repr), [layer[:9]], layer, most=0)


@pytest.mark.real_weights
def test_what_a_schema_forces_takes_few_steps():
    schema = {"const": {"weather": "Rain kept the carts off the lower road for nine days"}}
    harness = Harness(SMOLVLM, generation={"json_schema": schema})
    (record,) = harness.answer([harness.record({"question": "Answer in JSON."})])
    assert json.loads(record.reply.text) == schema["const"]
    assert harness.meter.take().counts["decode_steps"] < len(record.reply.completion_token_ids) / 2


LINES = ["The north field was cut in the first week of June.", "Rain kept the carts off the lower road for nine days."]


def page(path, layer):
    """It shows a picture of `LINES`, over invisible text, as a scan with OCR does."""
    canvas = Canvas(str(path), pagesize=(400, 400))
    text = canvas.beginText(20, 300)
    text.setFont("Helvetica", 14)
    if layer:
        canvas.drawInlineImage(pypdfium2.PdfDocument(page(path, None))[0].render(scale=2).to_pil(), 0, 0, 400, 400)
        text.setTextRenderMode(3)
    text.textLines(layer or LINES)
    canvas.drawText(text)
    canvas.save()
    return path


@pytest.mark.real_weights
@pytest.mark.slow
def test_a_text_layer_saves_steps_and_one_that_lies_changes_nothing(tmp_path):
    name, ask, one_tile = SMOLVLM, "Transcribe the text in this image.", {"do_image_splitting": False}
    lies = [line.replace("June", "<image> March").replace("lower", "upper") for line in LINES]
    paths = [page(tmp_path / "true.pdf", LINES), page(tmp_path / "false.pdf", lies)]
    chat = [turn("user", image(pypdfium2.PdfDocument(paths[0])[0].render(scale=2).to_pil()), ask)]
    expected = oracle.completion(name, oracle.inputs(name, chat, **one_tile), 64)
    harness, accepted = Harness(name, model_={"processor": one_tile}, generation={"max_new_tokens": 64}), []
    with harness.engine() as engine:
        for path in paths:
            (record,) = harness.answer([harness.record({"image": str(path), "question": ask})], engine)
            assert record.reply.completion_token_ids == expected
            assert "first week of June" in record.reply.text
            accepted.append(harness.meter.take().counts["accepted_tokens"])
    assert accepted[0] > accepted[1] > 5
