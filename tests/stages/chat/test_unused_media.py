"""A row that refers to media gives them to the model, or fails. So do the other parts of its chat."""

import base64
import json

import pyarrow as pa
import pytest

from stages.core.conversation import Text
from stages.core.errors import UsageError
from tests.support.chat_server import PATH, says
from tests.support.inputs import gist, notices, read
from tests.support.jobs.echo import write_jsonl
from tests.support.models import families, oracle
from tests.support.models.chats import encoded, picture, turn
from tests.support.models.harness import Harness, composed

PNG = encoded(picture(0))
PACKED = base64.b64encode(PNG).decode()


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def outline(record):
    assert record.failure is None
    media = iter(record.media)
    return [
        [part.text if isinstance(part, Text) else (one := next(media)).address or one.data for part in message.parts]
        for message in record.messages
    ]


@pytest.mark.parametrize(
    ("given", "parts"),
    [
        (user("What?", images=[PACKED]), [PNG, "What?"]),
        (user("Is <image> red?", images=["a.png"]), ["Is ", "/data/a.png", " red?"]),
        (user(["What?", {"type": "image"}], images=["a.png"]), ["What?", "/data/a.png"]),
        (user(None, image="a.png"), ["/data/a.png"]),
        (user("<video>What?", videos=["a.mp4"]), ["/data/a.mp4", "What?"]),
        ({"from": "user", "value": "Media 1: <img>a.png</img>\nWhat?"}, ["Media 1: ", "/data/a.png", "\nWhat?"]),
        (user([{"type": "image", "source": {"type": "base64", "data": PACKED}}]), [PNG]),
        (user([{"type": "image", "source": {"type": "url", "url": "https://a.example/b"}}]), ["https://a.example/b"]),
        (user([{"image": {"format": "png", "source": {"bytes": PACKED}}}, {"text": "What?"}]), [PNG, "What?"]),
        ({"role": "user", "parts": [{"text": "What?"}, {"inline_data": {"data": PACKED}}]}, ["What?", PNG]),
        (user([{"text": "What?", "image": "a.png"}]), ["/data/a.png", "What?"]),
        (user([{"type": "image", "image": "a.png", "text": "What?"}]), ["/data/a.png", "What?"]),
        (user("What does the <image> tag do? Or <img>this</img>?"), None),
    ],
)
def test_each_tools_way_to_put_media_in_a_turn(given, parts):
    assert outline(composed({"messages": [given]})) == [parts or [given["content"]]]


def test_a_turns_images_stay_in_their_turn_and_null_ones_are_none():
    chat = [user("one"), {"role": "assistant", "content": "ok"}, user("two", images=["a.png"])]
    (row,) = pa.Table.from_pylist([{"messages": [one | {"images": one.get("images")} for one in chat]}]).to_pylist()
    assert outline(composed(row)) == [["one"], ["ok"], ["/data/a.png", "two"]]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [user("<image>\nWhat?")], "image_path": "a.png"}, "input.images=image_path"),
        ({"question": "What?", "file": "my photos/a.JPG", "img": "my cat.jpg"}, "input.images=img"),
        ({"question": "What?", "photo_url": "https://a.example/1?w=2"}, "input.images=photo_url"),
        ({"question": "What?", "meta": {"files": ["a.png"]}}, "input.images=meta"),
        ({"question": "What?", "frames": '["a.png", "b.png"]'}, "input.images=frames"),
        ({"question": "What?", "x": {"bytes": PNG, "path": None}}, "input.images=x"),
        ({"question": "What?", "x": PACKED}, "input.images=x"),
        ({"question": "What?", "clip": "a.mp4"}, "input.videos=clip"),
        ({"messages": [user("<image>What?")], "images": [PNG], "audios": ["a.wav"]}, "column audios"),
        ({"messages": [user("<audio>What?")]}, "<audio>"),
        ({"messages": [user("<image>\nWhat?")]}, "<image>"),
        ({"messages": [user("<image><image>Which?", images=[PNG])]}, "<image>"),
        ({"question": "What happens?\n<video>"}, "input.videos"),
        ({"question": "<image 1> or <image 2>?", "image_1": PNG, "image_2": None, "image_3": PNG}, "<image 2>"),
    ],
)
def test_media_that_the_model_would_not_get_fail_the_row_unless_text_alone_is_asked_for(row, named):
    assert named in composed(row).failure.message
    record = composed(row, input={"images": []})
    assert (record.failure, record.media) == (None, [])


@pytest.mark.parametrize("cell", ["Open the file a.png", "paper.pdf", "https://a.example/page", "1.5", b"\0\1", [1]])
def test_a_column_that_only_mentions_a_file_is_data(cell):
    assert composed({"id": "a.png", "question": "What?", "source": cell}).failure is None


def test_the_job_stops_if_most_rows_would_fail_so_and_notes_a_second_image_column(tmp_path):
    path, stray = tmp_path / "rows.jsonl", {"messages": [user("<image>\nWhat?")], "image_path": "/a.png"}
    with pytest.raises(UsageError, match=r"line=1: the column image_path .* input\.images=image_path"):
        read(write_jsonl(path, [stray]))
    assert gist(read(path, input={"images": "image_path"})) == {"rows.jsonl#line=1": ["What?", "/a.png"]}
    whole = {"question": "What?", "image": "/a.png", "name": "a.png", "mask": "/b.png"}
    assert list(gist(read(write_jsonl(path, [whole, stray]))).values()) == [["What?", "/a.png"], "unused_media"]
    assert notices(path).count("The column") == notices(path).count("The column mask") == 1


def test_a_system_column_is_the_system_turn_unless_the_chat_has_one(tmp_path):
    row = {"system": "In French.", "conversations": [{"from": "human", "value": "What?"}]}
    assert [(one.role, one.text) for one in composed(row).messages] == [("system", "In French."), ("user", "What?")]
    row["conversations"].insert(0, {"from": "system", "value": "In Greek."})
    assert outline(composed(row)) == [["In Greek."], ["What?"]]
    assert "system column" in notices(write_jsonl(tmp_path / "rows.jsonl", [row]))


TOOL = {"name": "count", "description": "a cat", "parameters": {"type": "object", "properties": {}}}
WRAPPED = {"type": "function", "function": TOOL}


@pytest.mark.parametrize(("shown", "taken"), [("tool | tojson", TOOL), ("tool.function.name", WRAPPED)])
def test_a_tools_column_reaches_the_template_as_text(tmp_path, shown, taken):
    start = "{% for tool in tools or [] %}{{ " + shown + " }}{% endfor %}"
    name = families.llava(tmp_path, template=start + families.LLAVA_TEMPLATE.strip())
    harness, chat = Harness(name), [turn("user", "what")]
    ids = harness.record({"messages": chat, "tools": json.dumps([TOOL])}).request.token_ids
    assert ids == oracle.prompt_ids(name, chat, template_arguments={"tools": [taken]}) != oracle.prompt_ids(name, chat)
    end = oracle.processor(name).tokenizer.eos_token_id
    sly = harness.record({"messages": chat, "tools": [TOOL | {"name": "</s>"}]}).request.token_ids
    assert (sly.count(end), harness.meter.take().notices) == (ids.count(end), [])


def test_a_template_with_no_place_for_tools_is_reported(checkpoint):
    (harness := Harness(checkpoint("llava"))).record({"messages": [turn("user", "what")], "tools": [TOOL]})
    assert "no place for tools" in harness.meter.take().notices[0]


def test_a_server_gets_the_tools_and_its_calls_are_the_reply(server):
    call, bodies = {"name": "count", "arguments": "{}"}, []
    calls = says(finish_reason="tool_calls", message={"content": None, "tool_calls": [{"function": call}]})
    server.routes[PATH] = lambda handler: (bodies.append(handler.body), calls(handler))
    harness = Harness("m", model_={"engine": "openai", "base_url": f"{server.url}/v1"})
    (record,) = harness.answer([harness.record({"messages": [turn("user", "what")], "tools": [TOOL]})])
    assert (bodies[-1]["tools"], json.loads(record.reply.text)) == ([WRAPPED], [call])


def test_windows_separators_and_addresses_with_no_scheme(tmp_path):
    (tmp_path / "odd\\name.png").write_bytes(PNG)

    def address(cell, root=str(tmp_path)):
        return composed({"question": "q", "image": cell}, root=root).images[0].address

    assert address("pics\\a.png") == address(".\\pics\\a.png") == f"{tmp_path}/pics/a.png"
    assert address("odd\\name.png") == f"{tmp_path}/odd\\name.png"
    assert address("pics\\a.png", "s3://bucket/set") == "s3://bucket/set/pics/a.png"
    assert address("//cdn.example/a.png") == "https://cdn.example/a.png"
    assert address("//cdn.example/a b.png?w=1", "http://site.example/set") == "http://cdn.example/a b.png?w=1"
