"""Constrained decoding in the transformers engine, judged by the jsonschema package."""

import json

import jsonschema
import pytest

from pipeline.config.loading import load_config
from stages.core.errors import UsageError
from tests.support.models import oracle
from tests.support.models.chats import PHOTOS, as_row, generated_chats, turn
from tests.support.models.families import SMOLVLM
from tests.support.models.harness import Harness, completions

TAGS = load_config([str(PHOTOS.parent.parent / "configs/tagging.yaml")]).generation.json_schema
NESTED = {
    "type": "object",
    "properties": {"items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2}},
    "required": ["items"],
    "additionalProperties": False,
    "$defs": {
        "item": {
            "anyOf": [{"type": "integer", "minimum": 3, "maximum": 70}, {"type": "string", "pattern": "^é[a-z]{2}$"}]
        }
    },
}


@pytest.mark.real_weights
@pytest.mark.slow
def test_on_smolvlm_every_reply_that_ends_validates():
    generation = {"max_new_tokens": 64, "temperature": 1.0}
    harness = Harness(SMOLVLM, model_={"processor": {"do_image_splitting": False}}, generation=generation)
    schemas = [TAGS, NESTED] * 28
    rows = [{"question": "Describe it as JSON.", "image": str(PHOTOS / name)} for name in ("cat.jpg", "rocket.jpg")]
    records = [harness.record(rows[n // 2 % 2], str(n), json_schema=schema) for n, schema in enumerate(schemas)]
    replies = [record.reply for record in harness.answer(records)]
    ended = [
        (reply.text, schema) for reply, schema in zip(replies, schemas, strict=True) if reply.finish_reason == "stop"
    ]
    assert len(ended) >= 50
    assert len({text for text, _ in ended}) > 25
    for text, schema in ended:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("family", ["gemma3", "fallback"], ids=["continuous batching", "generate"])
def test_free_and_constrained_rows_share_a_batch(checkpoint, family):
    name, chats = checkpoint(family), [chat for chat in generated_chats(9) if chat[-1]["role"] == "user"]
    harness = Harness(name, generation={"max_new_tokens": 20}, resources={"max_batch": 3})
    choices = ("red cat", "red", 'a "dog"')
    free, bound = (
        [harness.record(as_row(chat), **settings) for chat in chats] for settings in ({}, {"choices": choices})
    )
    harness.answer([record for pair in zip(free, bound, strict=True) for record in pair])
    assert completions(free) == [oracle.completion(name, oracle.inputs(name, chat), 20) for chat in chats]
    assert {(record.reply.text in choices, record.reply.finish_reason) for record in bound} == {(True, "stop")}


def test_a_reply_with_a_given_start_cannot_be_structured(checkpoint):
    harness = Harness(checkpoint("gemma3"), generation={"choices": ["red"]})
    (record,) = harness.answer([harness.record(as_row([turn("user", "what"), turn("assistant", "a")]))])
    assert "cannot be structured" in record.failure.message


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["generation.json_schema={type: array, uniqueItems: true}"], "json_schema: cannot be enforced.*uniqueItems"),
        (["generation.json_schema={type: integer, minimum: 5, maximum: 1}"], "cannot be enforced"),
        (["generation.json_schema={type: strin}"], "cannot be enforced"),
        (["generation.json_schema={type: string, enum: [yes, no]}"], "cannot be enforced"),
        (["generation.choices=[yes, no]"], "as true or false; put it in quotes"),
        (["generation.choices=[a]", "generation.stop=x"], "choices and stop cannot go together"),
        (["generation.choices=[a]", "prompt.assistant=It is"], "prompt.assistant cannot go with"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_run(settings, message):
    with pytest.raises(UsageError, match=message):
        load_config(["input.path=in", "model.name=m", "output.path=out", *settings])
