"""The row that a user's function gets."""

import json

import pytest
import webdataset

from tests.support.jobs.scripted import replies, run_scripted
from tests.support.models.chats import encoded, picture

CODE = """
def look(row):
    sizes = [one.size for one in row["images"]]
    return [row["alt_text"], row.get("alt_text"), "alt_text" in row, "other" in row, sizes]

def shout(row):
    row["loud"] = row.pop("alt_text").upper()
    return row

def names(row):
    return row["loud"] + str("alt_text" in row)
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return f"{tmp_path}/mine.py"


@pytest.mark.parametrize("shown", [True, False])
def test_a_header_in_another_spelling_is_found_and_images_is_always_a_list(tmp_path, code, shown):
    picture(0).save(tmp_path / "a.png")
    (path := tmp_path / "rows.csv").write_text("ID,Images,Alt Text\na,a.png,red\nb,,none\n")
    run_scripted(tmp_path, path, steps=[{"name": "s", "function": f"{code}:look", "images": shown}])
    assert {key: json.loads(text) for key, text in replies(tmp_path / "out/s").items()} == {
        "a": ["red", "red", True, False, [list(picture(0).size)] * shown],
        "b": ["none", "none", True, False, []],
    }


def test_a_field_of_a_tar_samples_json_is_found(tmp_path, code):
    with webdataset.TarWriter(str(path := tmp_path / "a.tar")) as tar:
        tar.write({"__key__": "a", "png": encoded(picture(0), "PNG"), "json": {"alt_text": "red"}})
    run_scripted(tmp_path, path, steps=[{"name": "s", "function": f"{code}:look"}])
    assert json.loads(replies(tmp_path / "out/s")["a"])[:3] == ["red", "red", True]


def test_a_transform_finds_columns_likewise(tmp_path, code):
    (path := tmp_path / "rows.csv").write_text("id,Alt Text\na,red\n")
    steps = [{"name": "s", "function": f"{code}:names"}]
    run_scripted(tmp_path, path, steps=steps, input={"transform": f"{code}:shout"})
    assert replies(tmp_path / "out/s") == {"a": "REDFalse"}
