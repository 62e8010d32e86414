"""Nothing is computed twice, and no cache changes a token."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.support.models import oracle
from tests.support.models.chats import as_row, encoded, image, picture, turn
from tests.support.models.harness import Harness, composed, fetched

FAST_FAMILIES = ["gemma3", "idefics3", "llava", "qwen2.5-vl", "qwen3-vl"]
QUESTIONS = ["what is this", "count the red cat", "describe the left page"]


def answer(name, chats, **resources):
    """Checks the replies against `generate`'s, and returns them with the counts of work."""
    harness = Harness(name, generation={"max_new_tokens": 8}, resources=resources)
    records = harness.answer([harness.record(as_row(chat), str(n)) for n, chat in enumerate(chats)])
    replies = [record.reply.completion_token_ids for record in records]
    assert replies == [oracle.completion(name, oracle.inputs(name, chat), 8) for chat in chats]
    return replies, harness.meter.take().counts


def tiles_of(name, pixels):
    return len(Harness(name).record(as_row([turn("user", image(pixels), "x")])).request.tiles)


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_two_images_of_one_size_under_one_prompt_share_nothing_that_they_change(checkpoint, family):
    chats = [[turn("user", image(picture(seed)), "what is this")] for seed in (1, 2, 1)]
    (first, second, again), counts = answer(checkpoint(family), chats)
    assert first == again != second
    assert counts["replies_reused"] == 1


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_questions_on_one_image_share_its_preprocessing_its_features_and_its_prefix(checkpoint, family):
    name = checkpoint(family)
    chats = [[turn("user", image(picture(s)), "red " * 30 + question)] for question in QUESTIONS for s in (1, 2)]
    _, counts = answer(name, chats)
    assert counts["preprocessing_saved"] == 4
    assert counts["tiles_encoded"] == 2 * tiles_of(name, picture(1))
    assert counts["prompt_tokens_reused"] >= 4 * 30


def test_an_image_behind_different_text_is_encoded_once(checkpoint):
    chats = [[turn("user", question, image(picture(1)))] for question in QUESTIONS]
    _, counts = answer(checkpoint("gemma3"), chats, max_batch=1)
    assert (counts["tiles_encoded"], counts["prompt_tokens_reused"]) == (1, 0)


def test_a_tile_that_two_images_share_is_encoded_once(checkpoint):
    name, pages = checkpoint("idefics3"), [Image.new("RGB", (96, 96), "white") for _ in range(2)]
    for page, colour in zip(pages, ("red", "blue"), strict=True):
        page.paste(colour, (4, 4, 20, 20))
    _, counts = answer(name, [[turn("user", image(page), "what")] for page in pages])
    assert tiles_of(name, pages[0]) == 10
    assert counts["tiles_encoded"] == 5  # white, and each page's corner and overview


def test_with_no_room_for_caches_all_is_computed_and_the_tokens_stay(checkpoint):
    chats = [[turn("user", image(picture(1)), question)] for question in QUESTIONS]
    _, counts = answer(checkpoint("gemma3"), chats, max_batch=1, prefix_cache_gb=0, feature_cache_gb=0)
    assert (counts["tiles_encoded"], counts["prompt_tokens_reused"]) == (3, 0)


def test_requests_that_differ_in_their_settings_or_sample_are_not_merged(checkpoint):
    harness = Harness(checkpoint("gemma3"), generation={"max_new_tokens": 8})
    row = as_row([turn("user", "what")])
    records = [harness.record(row), harness.record(row, max_new_tokens=3)]
    records += [harness.record(row, name, temperature=1.5) for name in "ab"]
    assert len({tuple(record.reply.completion_token_ids) for record in harness.answer(records)}) == 4


def test_a_reused_reply_takes_each_rows_own_start(checkpoint):
    harness = Harness(checkpoint("gemma3"), generation={"max_new_tokens": 4})
    request = harness.record(as_row([turn("user", "what")])).request
    with harness.engine() as engine:
        first, second = (asyncio.run(engine.generate(replace(request, reply_start=start))) for start in "AB")
    assert (first.text[0], second.text[0], first.text[1:]) == ("A", "B", second.text[1:])


def test_a_repeated_address_is_fetched_once(checkpoint, server):
    server.routes["/a.png"] = encoded(picture(0))
    harness = Harness(checkpoint("gemma3"))
    records = [composed({"question": "q", "image": f"{server.url}/a.png"}) for _ in range(5)]
    assert not any(record.failure for record in fetched(records, harness.job.fetch(harness.meter)))
    assert len(server.requests["/a.png"]) == 1


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_pixels_travel_as_uint8(checkpoint, family):
    request = Harness(checkpoint(family)).record(as_row([turn("user", image(picture(1)), "what")])).request
    assert {tile.pixels.dtype for tile in request.tiles} == {np.dtype(np.uint8)}
    assert {tile.channels_last for tile in request.tiles} == {family in ("gemma3", "llava")}
