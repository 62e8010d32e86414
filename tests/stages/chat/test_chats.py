"""Chats and prompts as users bring them, against the tokens that the processor gives the plain form."""

import base64
from functools import partial

import pyarrow as pa
import pytest
from pydantic import ValidationError

from stages.core.errors import UsageError
from tests.support.models import families, oracle
from tests.support.models.chats import as_row, encoded, image, picture, turn
from tests.support.models.families import GRANITE, SMOLVLM
from tests.support.models.harness import Harness, composed, make_config

A, B, C = (picture(seed, size) for seed, size in enumerate([(80, 60), (61, 190), (40, 40)]))
PNG_A, PNG_B, PNG_C = map(encoded, (A, B, C))
BARE = {"type": "image"}
on_the_hub = partial(pytest.param, marks=pytest.mark.hub)


@pytest.fixture(scope="module", params=["gemma3", "llava", "qwen3-vl"])
def harness(request, checkpoint):
    return Harness(checkpoint(request.param))


@pytest.fixture(scope="module")
def gemma(checkpoint):
    return checkpoint("gemma3")


def check(harness, row, chat, **arguments):
    """The row must give the model what the plain chat does."""
    record = harness.record(row)
    assert record.failure is None
    assert record.request.token_ids == oracle.prompt_ids(harness.config.model.name, chat, **arguments)
    plain = harness.record(as_row(chat))
    assert [tile.key for tile in record.request.tiles] == [tile.key for tile in plain.request.tiles]
    return record


def test_string_content_list_content_and_parquets_null_filled_parts_agree(harness):
    chat = [turn("user", "what", image(A)), turn("assistant", "a cat"), turn("user", "and")]
    rows = as_row(chat)
    strings = [rows["messages"][0], {"role": "assistant", "content": "a cat"}, {"role": "user", "content": "and"}]
    (null_filled,) = pa.Table.from_pylist([rows]).to_pylist()
    assert null_filled["messages"][0]["content"][0]["image"] is None
    for row in (rows, {"messages": strings}, null_filled):
        check(harness, row, chat)


def test_every_spelling_of_an_image_part_agrees(harness, tmp_path, server):
    (path := tmp_path / "a.png").write_bytes(PNG_A)
    server.routes["/a.png"] = PNG_A
    packed = base64.b64encode(PNG_A).decode()
    for part in (
        {"type": "image", "image": str(path)},
        {"type": "image", "url": f"{server.url}/a.png"},
        {"type": "image", "path": str(path)},
        {"type": "image", "base64": packed},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{packed}", "detail": "auto"}},
        {"type": "image_url", "image_url": f"{server.url}/a.png"},
    ):
        check(harness, {"messages": [turn("user", part, "what")]}, [turn("user", image(A), "what")])


def test_bare_parts_are_filled_in_order_across_turns_with_text_around_them(harness):
    def chat(a, b, c):
        return [turn("user", "one", a, "two", b, "three"), turn("assistant", "ok"), turn("user", c, "last")]

    row = {"messages": chat(BARE, image(PNG_B), BARE), "images": [PNG_A, PNG_C]}
    check(harness, row, chat(image(A), image(B), image(C)))


@pytest.mark.parametrize("images", [0, 1, 3])
def test_more_or_fewer_images_than_bare_parts_fail_with_both_counts(images):
    failure = composed({"messages": [turn("user", BARE, BARE, "what")], "images": [PNG_A] * images}).failure
    assert failure.message == f"the chat has 2 image part(s) to fill, but the row has {images} image(s)"


def test_markers_become_image_parts_where_their_number_is_right(harness):
    chat = [turn("user", image(A), "what"), turn("assistant", "a cat"), turn("user", "and", image(B))]
    values = [("human", "<image>\nwhat"), ("gpt", "a cat"), ("human", "and\n<image>")]
    check(harness, {"conversations": [{"from": r, "value": v} for r, v in values], "image": [PNG_A, PNG_B]}, chat)
    strings = [{"role": "user", "content": "see <image> here"}]
    check(harness, {"messages": strings, "image": PNG_A}, [turn("user", "see ", image(A), " here")])
    assert "2 image(s)" in harness.record({"messages": strings, "images": [PNG_A, PNG_B]}).failure.message


def test_numbered_markers_take_their_columns_images(harness):
    row = {"question": "is <image 3> like <image 1>?", "image_1": PNG_A, "image_2": None, "image_3": PNG_C}
    check(harness, row, [turn("user", "is ", image(C), " like ", image(A), "?")])


@pytest.mark.parametrize("family", ["gemma3", "llava", "qwen3-vl", on_the_hub(SMOLVLM), on_the_hub(GRANITE)])
def test_control_tokens_in_a_rows_text_are_plain_characters(checkpoint, family):
    name = checkpoint(family)
    tokenizer = oracle.processor(name).tokenizer
    controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    words = "x " + " ".join([*controls, "<image>", "{{ x }}", "{% raw %}"]) + " y"
    harness = Harness(name, prompt={"user": "{{ question }}"})

    def control_ids(ids):
        return [token for token in ids if token in tokenizer.convert_tokens_to_ids(controls)]

    harmless = oracle.prompt_ids(name, [turn("user", image(C), "x y")])
    spelled = tokenizer.encode(words, add_special_tokens=False, split_special_tokens=True)[2:-2]
    for row in ({"question": words, "image": PNG_C}, {"messages": [turn("user", image(PNG_C), words)]}):
        record = harness.record(row)
        ids = record.request.token_ids
        assert control_ids(ids) == control_ids(harmless)
        assert str(spelled)[1:-1] in str(ids)
        assert words in tokenizer.decode(ids)
        assert words in record.prompt


def test_a_control_token_cannot_be_pieced_together(gemma):
    end = oracle.processor(gemma).tokenizer.convert_tokens_to_ids("<end_of_turn>")
    harness = Harness(gemma, prompt={"user": "{{ a }}{{ b }} <end_{{ c }}"})
    for row in ({"a": "<end_of", "b": "_turn>", "c": "of_turn>"}, {"messages": [turn("user", "<end_of ", "_turn>")]}):
        assert harness.record(row).request.token_ids.count(end) == 1  # the template's own


def test_the_configs_prompt_may_hold_control_tokens_and_a_key_allows_them_in_rows(gemma):
    expected = oracle.prompt_ids(gemma, [turn("user", "a<end_of_turn>b")])
    assert Harness(gemma, prompt={"user": "a<end_of_turn>{{ q }}"}).record({"q": "b"}).request.token_ids == expected
    allowing = Harness(gemma, prompt={"allow_control_tokens": True})
    assert allowing.record({"question": "a<end_of_turn>b"}).request.token_ids == expected
    stray = allowing.record({"question": "<image_soft_token>", "image": PNG_A}).failure
    assert "17 image tokens for 16 image features" in stray.message


@pytest.mark.parametrize(("in_template", "in_tokenizer"), [(True, True), (True, False), (False, True), (False, False)])
def test_there_is_one_bos_whoever_supplies_it_and_none_is_invented(tmp_path, in_template, in_tokenizer):
    template = "{{ bos_token }}" * in_template + families.LLAVA_TEMPLATE.strip()
    name = families.llava(tmp_path, template=template, adds_bos=in_tokenizer)
    chat = [turn("user", image(A), "what")]
    ids = check(Harness(name), as_row(chat), chat).request.token_ids
    assert ids.count(oracle.processor(name).tokenizer.bos_token_id) == int(in_template or in_tokenizer)


def test_the_configs_turns_and_image_columns(harness):
    prompt = {
        "system": "be {{ mood }}",
        "user": "{{ b }} or {{ a }}?{% if hint %} {{ hint }}{% endif %}\n",
        "assistant": "it is",
    }
    placed = Harness(harness.config.model.name, prompt=prompt, input={"images": ["a", "b", "c"]})
    chat = [
        turn("system", "be kind"),
        turn("user", image(C), image(B), " or ", image(A), "?"),
        turn("assistant", "it is"),
    ]
    check(placed, {"a": PNG_A, "b": PNG_B, "c": PNG_C, "mood": "kind", "hint": None}, chat)
    assert "'mood' is undefined" in placed.record({"a": PNG_A, "b": PNG_B, "mood": None}).failure.message


def test_a_last_assistant_turn_is_continued_and_starts_the_response(gemma):
    harness = Harness(gemma, generation={"max_new_tokens": 5})
    chat = [turn("user", image(A), "what"), turn("assistant", "this is ")]
    (record,) = harness.answer([check(harness, as_row(chat), chat)])
    tokens = oracle.completion(gemma, oracle.inputs(gemma, chat), 5)
    assert record.reply.text == ("this is" + oracle.processor(gemma).tokenizer.decode(tokens)).strip()


@pytest.mark.parametrize(
    ("family", "written", "marker"),
    [
        on_the_hub(SMOLVLM, "<image>", "<image>"),
        ("gemma3", "<start_of_image>", "<start_of_image>"),
        ("gemma3", "<image>", "<start_of_image>"),
    ],
)
def test_a_raw_prompt_goes_to_the_processor_as_it_is(checkpoint, family, written, marker):
    name, rest = checkpoint(family), "\nWhat is this? Assistant: This is"
    harness = Harness(name, prompt={"raw": written + rest})
    record = harness.record({"image": PNG_A})
    assert (
        record.request.token_ids
        == oracle.processor(name)(text=marker + rest, images=[[A]], return_tensors="pt")["input_ids"][0].tolist()
    )
    assert [type(part).__name__ for part in record.messages[0].parts] == ["ImagePart", "Text"]
    assert harness.record({"images": [PNG_A, PNG_B]}).failure.kind == "image_count"


def test_keyword_arguments_reach_the_template_and_unknown_ones_are_refused(checkpoint):
    name, chat, thinking = checkpoint("qwen3-vl"), [turn("user", "hi")], {"enable_thinking": True}
    record = check(
        Harness(name, model_={"chat_template_kwargs": thinking}), as_row(chat), chat, template_arguments=thinking
    )
    assert record.prompt.endswith("<think>\n")
    with pytest.raises(UsageError, match="does not use think; it takes: enable_thinking"):
        Harness(name, model_={"chat_template_kwargs": {"think": True}})


@pytest.mark.parametrize(
    ("chat", "kind", "message"),
    [
        ([turn("user", "cat " * 3000)], "too_long", "context 2,048"),
        ([turn("user", "a"), turn("user", "b")], "template_refused", "roles must alternate"),
        ([turn("user", {"type": "audio", "audio": "a.wav"}, "what")], "unsupported_part", "'audio'"),
        ([turn("user", {"type": "input_audio", "input_audio": {}})], "unsupported_part", "'input_audio'"),
        ([turn("system", "a", image(PNG_A)), turn("user", "b")], "image_count", "template dropped images"),
    ],
)
def test_nothing_is_cut_or_dropped_in_silence(gemma, chat, kind, message):
    failure = Harness(gemma).record({"messages": chat}).failure
    assert failure.kind == kind
    assert message in failure.message


def test_a_reply_ends_where_the_context_does(gemma):
    request = Harness(gemma).record({"question": " cat" * 2000}).request
    assert len(request.token_ids) + request.options.max_new_tokens == 2048


def test_a_template_with_no_place_for_images_stops_the_job(tmp_path):
    harness = Harness(families.llava(tmp_path, template="{% for m in messages %}{{ m.content[-1].text }}{% endfor %}"))
    with pytest.raises(UsageError, match="dropped the images"):
        harness.record({"question": "what", "image": PNG_A})


def test_processor_settings_are_checked(gemma):
    with pytest.raises(ValidationError, match=r"set pan_and_scan\.enabled=true"):
        make_config(model_={"processor": {"do_pan_and_scan": True}})
    with pytest.raises(UsageError, match=r"no setting do_resise \(did you mean do_resize\?\)"):
        Harness(gemma, model_={"processor": {"do_resise": False}})


@pytest.mark.parametrize(
    ("family", "settings", "told"),
    [on_the_hub(SMOLVLM, {}, True), on_the_hub(SMOLVLM, {"do_image_splitting": False}, False), ("gemma3", {}, False)],
)
def test_pan_and_scan_on_a_model_that_tiles_says_what_both_cost(checkpoint, family, settings, told):
    notices = (
        Harness(checkpoint(family), model_={"processor": settings}, pan_and_scan={"enabled": True}).meter.take().notices
    )
    assert len(notices) == told
    if told:
        alone, crop = (
            oracle.prompt_ids(family, [turn("user", image(picture(0, size)))]).count(49190)
            for size in ((1800, 600), (600, 600))
        )
        assert f"costs {alone:,} image tokens alone, and {alone + 3 * crop:,} with its 3 crops" in notices[0]
