"""Arrow files, Excel sheets, COCO's JSON, and tables that keep each image once."""

import base64
import datetime
import json
import os
from collections import defaultdict

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.core.errors import UsageError
from tests.support.inputs import gist, notices, read
from tests.support.jobs.echo import write_jsonl
from tests.support.models.chats import encoded, picture
from tests.support.processes import panscan

HI = {"prompt": {"user": "Hi"}}
WORDS = st.text(st.characters(categories=["L", "N"]), min_size=1, max_size=8)


def columns(path, **sections):
    return {key: json.loads(record.input) for key, record in read(path, **sections).items()}


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@settings(max_examples=20)
@given(st.lists(WORDS, min_size=1, max_size=9), st.integers(1, 4))
def test_an_arrow_file_gives_its_rows_and_is_refused_if_cut(tmp_path_factory, new, questions, batch):
    table, path = pa.table({"question": questions}), tmp_path_factory.mktemp("arrow") / "a.arrow"
    with new(path, table.schema) as writer:
        writer.write_table(table, batch)
    assert list(columns(path.parent).values()) == table.to_pylist()
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UsageError, match="cannot read"):
        read(path)


@settings(max_examples=15)
@given(st.lists(st.tuples(WORDS, st.none() | WORDS | st.integers(-(10**9), 10**9)), min_size=1, max_size=5))
def test_an_excel_sheet_gives_what_was_written(tmp_path_factory, rows):
    with xlsxwriter.Workbook(path := tmp_path_factory.mktemp("excel") / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for line, cells in enumerate([(" Question", "label"), *rows]):
            sheet.write_row(2 * line + 1, 0, cells)
        book.add_worksheet("Empty")
    assert list(columns(path).values()) == [{"question": question, "label": label} for question, label in rows]


def test_a_workbook_with_a_title_several_sheets_dates_and_formulas(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes"])
    sheet = book.create_sheet("Rows")
    for cells in (["My photos"], ["id", "question", "day"], [7, "q", datetime.date(2026, 1, 2)], [8, "q", "=1+1"]):
        sheet.append(cells)
    sheet["A3"].number_format = "000"
    book.save(path)
    records = read(path)
    assert read(path, input={"sheet": "Rows", "skip_lines": 1}).keys() == records.keys()
    assert json.loads(records["007"].input) == {"question": "q", "day": "2026-01-02"}
    assert "C4 of a.xlsx is a formula with no saved value" in records["8"].failure.message
    with pytest.raises(UsageError, match=r"input\.max_line_length"):
        with xlsxwriter.Workbook(path) as other:
            other.add_worksheet().write_column(0, 0, ["question", "x" * 2000])
        read(path, input={"max_line_length": 1000})


def test_pictures_that_lie_on_a_sheet_are_not_passed_over(tmp_path):
    picture(0).save(tmp_path / "a.png")
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        (sheet := book.add_worksheet()).write_column(0, 0, ["question", "What?"])
        sheet.insert_image(1, 1, tmp_path / "a.png")
    with pytest.raises(UsageError, match="pictures on its sheets"):
        read(path)
    assert list(gist(read(path, input={"images": []})).values()) == [["What?"]]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 3), WORDS), max_size=8),
    st.permutations(["info", "images", "annotations"]),
    st.sampled_from([None, 2]),
)
def test_coco_gives_each_image_its_captions_in_order(tmp_path_factory, captions, order, indent):
    parts = {
        "info": {"year": 2017},
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(3)],
        "annotations": [{"id": n, "image_id": owner, "caption": text} for n, (owner, text) in enumerate(captions)],
    }
    path, expected = tmp_path_factory.mktemp("coco") / "a.json", defaultdict(list)
    path.write_text(json.dumps({key: parts[key] for key in order}, indent=indent))
    for owner, text in captions:
        expected[owner].append(text)
    records = read(path, input={"max_line_length": 200, "image_root": "/val"}, **HI)
    found = {key: (record.images[0].address, json.loads(record.input)["captions"]) for key, record in records.items()}
    assert found == {str(n): (f"/val/{n}.jpg", expected[n]) for n in range(3)}
    assert ("name no image" in notices(path, **HI)) == bool(expected[3])


def test_cocos_boxes_get_their_categorys_name_and_a_row_with_images_is_no_coco(tmp_path):
    box = {"image_id": 1, "category_id": 5, "bbox": [0, 0, 2, 2]}
    whole = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [box],
        "categories": [{"id": 5, "name": "cat"}],
    }
    assert columns(write_jsonl(tmp_path / "a.json", [whole]), **HI)["1"]["annotations"] == [box | {"category": "cat"}]
    assert len(read(write_jsonl(tmp_path / "a.json", [{"images": ["a.jpg"], "annotations": []}] * 2), **HI)) == 2


@settings(max_examples=20)
@given(st.lists(st.integers(0, 2), max_size=5).flatmap(lambda more: st.permutations(list(enumerate([0, 1, 2, *more])))))
def test_an_image_cell_may_be_the_index_of_any_other_row(tmp_path_factory, rows):
    images, path = [encoded(picture(n), "JPEG") for n in range(3)], tmp_path_factory.mktemp("tsv") / "a.tsv"
    cells = [(n, base64.b64encode(images[n]).decode() if n < 3 else float(owner)) for n, owner in rows]
    pd.DataFrame(cells, columns=["INDEX", "Image"]).to_csv(path, sep="\t", index=False)
    assert gist(read(path, input={"id": "index"}, **HI)) == {str(n): ["Hi", images[owner]] for n, owner in rows}


def test_check_prints_under_an_ascii_locale_and_names_a_nul(tmp_path):
    (path := tmp_path / "a.csv").write_text("question\ncaf\xe9 au lait\nb\0d\n")
    served = ["model.name=m", "model.engine=openai", "model.base_url=http://127.0.0.1:1"]
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    checked = panscan("check", f"input.path={path}", *served, env=environment)
    assert (checked.returncode, "caf\xe9\xb7au" in checked.stdout) == (0, True), checked.stderr
    assert "line 3 of a.csv holds a NUL" in checked.stdout
