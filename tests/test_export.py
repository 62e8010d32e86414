"""`panscan export`."""

import json

import pytest
import transformers

from pipeline.export.destination import Destination
from pipeline.export.formats import export
from stages.errors import UsageError
from tests.chats import PHOTOS, image, turn
from tests.echo import write_jsonl
from tests.outputs import write_output
from tests.processes import panscan

CAT = str(PHOTOS / "cat.jpg")


def test_transformers_lines_have_the_shape_of_its_pipelines_result(checkpoint, tmp_path):
    chat = [turn("user", image(CAT), "what"), turn("assistant", "a cat"), turn("user", "and")]
    (expected,) = transformers.pipeline("image-text-to-text", checkpoint("gemma3"))(text=chat, max_new_tokens=3)
    bare = [turn("user", {"type": "image"}, "what"), *chat[1:]]
    rows = [{"id": "a", "messages": bare, "image": CAT}, {"id": "b", "messages": chat[:2]}]
    replies = {"a": expected["generated_text"][-1]["content"], "b": "a cat, asleep"}
    write_output(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", replies)
    assert panscan("export", tmp_path / "out", tmp_path / "x.jsonl", "--format", "transformers").returncode == 0
    lines = {line.pop("id"): line for line in map(json.loads, (tmp_path / "x.jsonl").read_text().splitlines())}
    assert lines["a"] == expected
    assert lines["b"]["generated_text"] == [chat[0], {"role": "assistant", "content": "a cat, asleep"}]


def test_a_file_is_replaced_only_on_request_and_never_one_of_the_outputs_own(tmp_path):
    output = write_output(PHOTOS, tmp_path / "out", {}, prompt={"user": "Hi"})
    (path := tmp_path / "x.jsonl").write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        export(output, Destination(str(path)), "transformers")
    assert path.read_text() == "mine"
    export(output, Destination(str(path), overwrite=True), "transformers")
    assert len(path.read_text().splitlines()) == 6
    with pytest.raises(UsageError, match="part of the output"):
        export(output, Destination(f"{output}/run.json", overwrite=True), "transformers")
