"""Runs chats through our engine and through `generate`, and compares the tokens."""

import random
from dataclasses import replace

from tests.support.models import oracle
from tests.support.models.chats import as_row
from tests.support.models.harness import Harness, completions


def with_layers(records, replies):
    """Each gets its reply as a text layer, with a wrong token here and there."""
    rng = random.Random(0)
    for record, reply in zip(records, replies, strict=True):
        layer = [rng.choice(reply) if rng.random() < 0.15 else token for token in reply]
        record.request = replace(record.request, text_layer=layer)
    return records


def check_against_generate(name, chats, limits, resources, **processor):
    harness = Harness(name, model_={"processor": processor}, resources=resources)
    records = [harness.record(as_row(chat), str(n), max_new_tokens=limits[n]) for n, chat in enumerate(chats)]
    ours = completions(harness.answer(records))
    prepared = [oracle.inputs(name, chat, **processor) for chat in chats]
    assert [record.reply.prompt_token_ids for record in records] == [p["input_ids"][0].tolist() for p in prepared]
    assert ours == [oracle.completion(name, inputs, limit) for inputs, limit in zip(prepared, limits, strict=True)]
    return harness.meter.take()
