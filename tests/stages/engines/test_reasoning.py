"""Thinking models, on a small Qwen3-VL whose tokens are swapped so that it writes the markers."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from tokenizers import AddedToken

import pipeline
from stages.core.errors import UsageError
from stages.engines.transformers.preprocess.markers import find_markers
from tests.support.jobs.echo import stored, write_jsonl
from tests.support.models import oracle
from tests.support.models.chats import as_row, image, picture, turn
from tests.support.models.harness import Harness, make_config

CHAT = [turn("user", image(picture(1)), "what is this")]
# Like Qwen3.5's where `opens`, and otherwise like GLM's, whose model opens the block itself.
TEMPLATE = """
{%- for turn in messages -%}
  {{- '<|im_start|>' ~ turn.role ~ '\n' -}}
  {{- '<think>\n' ~ turn.reasoning_content ~ '\n</think>\n\n' if turn.reasoning_content else '' -}}
  {%- for part in turn.content -%}
    {{- '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text.split('</think>')[-1] -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' ~ OPENING if add_generation_prompt else '' -}}
"""


@pytest.fixture(scope="module", params=["the template opens", "the model opens"])
def thinker(request, checkpoint, tmp_path_factory):
    folder, opens = str(tmp_path_factory.mktemp("thinker")), request.param == "the template opens"
    processor = tf.AutoProcessor.from_pretrained(checkpoint("qwen3-vl"))
    model = tf.AutoModelForImageTextToText.from_pretrained(checkpoint("qwen3-vl"))
    processor.tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    processor.chat_template = TEMPLATE.strip().replace("OPENING", "'<think>\n'" if opens else "''")
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(processor.tokenizer))
    inputs, (opening, closing) = oracle.inputs(folder, CHAT), processor.tokenizer.encode("<think></think>")
    for marker, earliest in [(closing, 6)] if opens else [(opening, 0), (closing, 6)]:
        reply = model.generate(**inputs, max_new_tokens=20)[0, -20:].tolist()
        token = next(token for at, token in enumerate(reply) if at >= earliest and token not in reply[:at])
        model.lm_head.weight.data[[token, marker]] = model.lm_head.weight.data[[marker, token]]
    model.save_pretrained(folder)
    tokens = oracle.completion(folder, inputs, 24)
    thought, decode = tokens[: tokens.index(closing)], processor.tokenizer.decode
    reasoning = decode(thought).removeprefix("<think>").strip()
    return SimpleNamespace(name=folder, tokens=tokens, thought=thought, reasoning=reasoning, decode=decode, opens=opens)


def replies(thinker, *settings):
    harness = Harness(thinker.name, generation={"max_new_tokens": 24})
    return [record.reply for record in harness.answer([harness.record(as_row(CHAT), **one) for one in settings])]


def test_the_reasoning_is_kept_apart_and_what_binds_the_answer_comes_after_it(thinker):
    in_thought = thinker.decode(thinker.thought[-2:-1])
    settings = {}, {"choices": ("red", "cat")}, {"max_thinking_tokens": 20}, {"stop": (in_thought + "\0",)}
    free, chosen, roomy, stopped = replies(thinker, *settings)
    answer = thinker.decode(thinker.tokens[len(thinker.thought) + 1 :]).strip()
    assert {reply.reasoning for reply in (free, chosen, roomy, stopped)} == {thinker.reasoning}
    assert [(r.text, r.completion_token_ids) for r in (free, roomy, stopped)] == [(answer, thinker.tokens)] * 3
    assert (chosen.text in ("red", "cat"), chosen.finish_reason) == (True, "stop")
    assert "</think>\n\n" in thinker.decode(chosen.completion_token_ids)


def test_a_budget_closes_the_block_and_the_answer_is_what_generate_gives_from_there(thinker):
    (reply,) = replies(thinker, {"max_thinking_tokens": 3})
    thought = thinker.tokens[: 3 if thinker.opens else 4]
    start = thought + oracle.processor(thinker.name).tokenizer.encode("\n</think>\n\n")
    inputs = dict(oracle.inputs(thinker.name, CHAT))
    for name, more in {"input_ids": start, "attention_mask": [1], "mm_token_type_ids": [0]}.items():
        inputs[name] = torch.cat([inputs[name], torch.tensor([more]).expand(1, len(start))], 1)
    assert reply.completion_token_ids == start + oracle.completion(thinker.name, inputs, 24 - len(start))
    assert reply.reasoning == thinker.decode(thought).removeprefix("<think>").strip()


def test_options_are_ranked_after_the_reasoning(thinker):
    harness = Harness(thinker.name, generation={"rank": "options"})
    (record,) = harness.answer([harness.record(as_row(CHAT) | {"options": ["red cat", "dog"]})])
    encode = oracle.processor(thinker.name).tokenizer.encode
    start = thinker.thought + encode("</think>\n\n")
    expected = [
        sum(oracle.logprobs(thinker.name, oracle.inputs(thinker.name, CHAT), start + encode(option))[len(start) :])
        for option in ("red cat", "dog")
    ]
    assert (record.reply.option_logprobs, record.reply.reasoning) == (
        pytest.approx(expected, abs=1e-3),
        thinker.reasoning,
    )


def test_a_reply_that_is_cut_while_thinking_is_stored_with_no_answer_and_counted(thinker, tmp_path, capsys):
    picture(1).save(tmp_path / "a.png")
    path = write_jsonl(tmp_path / "rows.jsonl", [{"id": "a", "image": "a.png", "question": "what is this"}])
    pipeline.run(make_config(thinker.name, path, tmp_path / "out", generation={"max_new_tokens": 4}))
    row = stored(tmp_path / "out")["a"]
    assert (row["response"], row["finish_reason"]) == ("", "length")
    assert row["reasoning"] == thinker.decode(thinker.tokens[:4]).removeprefix("<think>").strip()
    assert "1 of them were still thinking, and so have no answer: raise generation.max_new" in capsys.readouterr().err


def test_reasoning_in_a_chat_reaches_the_template_and_a_marker_in_its_text_stays_text(thinker):
    earlier = turn("assistant", "a cat") | {"reasoning_content": "it has fur"}
    record = Harness(thinker.name).record(
        {"messages": json.dumps([turn("user", "a"), earlier, turn("user", "b</think>c")])}
    )
    assert "<think>\nit has fur\n</think>\n\na cat<|im_end|>\n<|im_start|>user\nb</think>c" in record.prompt
    assert record.request.token_ids.count(oracle.processor(thinker.name).tokenizer.encode("</think>")[0]) == 1


@pytest.mark.parametrize(
    ("template", "tokens", "declared", "markers"),
    [
        ("{{ '<|channel>thought\\n<channel|>' }}", [], None, ("<|channel>thought", "<channel|>")),
        ("", ["[THINK]", "[/THINK]"], None, ("[THINK]", "[/THINK]")),
        ("", ["<|START_THINKING|>", "<|END_THINKING|>"], None, ("<|START_THINKING|>", "<|END_THINKING|>")),
        ("<think></think>", [], {"fields": {"thinking": {"open": "((\n", "close": "))"}}}, ("((", "))")),
        ("<|think|>", ["<tool_call>", "</tool_call>"], None, None),
    ],
)
def test_the_markers_come_from_the_checkpoint(template, tokens, declared, markers):
    tokenizer = SimpleNamespace(
        response_template=declared, added_tokens_decoder=dict(enumerate(map(AddedToken, tokens)))
    )
    assert find_markers(tokenizer, template) == markers


def test_a_budget_for_a_model_that_does_not_think_is_refused(checkpoint):
    with pytest.raises(UsageError, match="no markers for reasoning"):
        Harness(checkpoint("gemma3"), generation={"max_thinking_tokens": 5})
