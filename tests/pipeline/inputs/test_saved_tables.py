"""Titles, encodings, merged cells and sheets of notes leave the rows as they are in a clean file."""

import gzip
import json
import random

import pandas as pd
import pytest
import xlsxwriter

from pipeline.config.recipe import read_options
from pipeline.inputs import splitting
from pipeline.inputs.listing import list_input
from pipeline.inputs.reading import read_shard
from stages.core.errors import UsageError
from tests.support.inputs import gist, notices, read
from tests.support.models.harness import make_config

HEADER = ["id", "image", "question"]
CELLS = [["a", "/a.png", "¿Qué año es?"], ["b", "/b.png", "Quelle fenêtre, à 5 €, est fermée?"]]
FRAME = pd.DataFrame(CELLS, columns=HEADER)
GIST = {key: [question, image] for key, image, question in CELLS}
TEXTS = {
    "csv": FRAME.to_csv(index=False),
    "txt": FRAME.to_csv(index=False, sep="\t"),
    "jsonl": FRAME.to_json(orient="records", lines=True, force_ascii=False),
    "json": FRAME.to_json(orient="records", indent=2, force_ascii=False),
}


def saved(path, text, encoding="utf-8"):
    path.write_bytes(gzip.compress(text.encode(encoding)) if path.suffix == ".gz" else text.encode(encoding))
    return path


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for line, cells in enumerate(rows):
                sheet.write_row(line, 0, cells)
    return path


def rows(path, **sections):
    """Their columns, before any check of them."""
    reading = read_options(make_config(path=path, **sections))
    (shard,) = list_input(reading.input, lambda _: False).shards
    return [row.error.message if row.error else row.columns for _, row in read_shard(shard, reading)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", [*TEXTS, "csv.gz"])
def test_an_encoding_is_found_and_named(tmp_path, ending, encoding):
    path = saved(tmp_path / f"a.{ending}", TEXTS[ending.removesuffix(".gz")], encoding)
    assert gist(read(path)) == GIST
    assert notices(path).partition(". If")[0] == ("" if "utf-8" in encoding else f"a.{ending} is read as {encoding}")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Что изображено на картинке?", "cp1251"),
        ("この写真には何が写っていますか", "cp932"),
        ("It\u2019s “red”", "cp1252"),
    ],
)
def test_other_code_pages(tmp_path, text, encoding):
    assert rows(saved(tmp_path / "a.csv", f"id,question\n1,{text}\n", encoding)) == [{"id": "1", "question": text}]


@pytest.mark.parametrize(("encoding", "mark"), [("mac-roman", ""), ("utf-16-le", "\ufeff"), ("UTF8", "\ufeff")])
def test_the_key_overrides_what_is_found(tmp_path, encoding, mark):
    assert gist(read(saved(tmp_path / "a.csv", mark + TEXTS["csv"], encoding), input={"encoding": encoding})) == GIST


@pytest.mark.parametrize("name", ["ansi-ish", "base64", ""])
def test_a_name_that_is_no_encoding_is_refused(name):
    with pytest.raises((UsageError, ValueError), match="must be an encoding"):
        make_config(path="a.csv", input={"encoding": name})


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_a_file_that_starts_as_ascii_is_utf_8(tmp_path, ending):
    frame = pd.DataFrame({"id": range(3000), "question": ["what is in it? " * 7] * 2999 + ["café"]})
    text = (
        frame.to_csv(index=False) if ending == "csv" else frame.to_json(orient="records", lines=True, force_ascii=False)
    )
    path = saved(tmp_path / f"a.{ending}", text)
    assert (rows(path)[-1]["question"], "is read as" in notices(path)) == ("café", False)


def test_a_code_page_that_shows_only_late_fails_its_rows_and_names_the_key(tmp_path):
    path = saved(tmp_path / "a.csv", f"question\n{'x' * 2**18}\ncafé\n", "cp1252")
    assert "line 3 of a.csv is not utf-8 text; set input.encoding" in rows(path)[1]
    assert rows(path, input={"encoding": "cp1252"})[1] == {"question": "café"}


@pytest.mark.parametrize(("encoding", "is_split"), [("utf-8-sig", True), ("cp1252", True), ("utf-16", False)])
def test_every_span_of_a_large_file_has_the_files_encoding(tmp_path, monkeypatch, encoding, is_split):
    monkeypatch.setattr(splitting, "SPAN_BYTES", 40)
    questions = [cells[2] for cells in CELLS] + ["È", "ì", "ø"] * 5
    text = "".join(json.dumps({"question": one}, ensure_ascii=False) + "\n" for one in questions)
    reading = read_options(make_config(path=saved(tmp_path / "a.jsonl", text, encoding)))
    spans = splitting.split(list_input(reading.input, lambda _: False).shards[0], reading.input)
    assert (len(spans) > 1) == is_split
    assert [row.columns["question"] for span in spans for _, row in read_shard(span, reading)] == questions


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize(
    "title",
    [
        "Shelf photos, week 12\n\n",
        "Shelf photos, week 12, Berlin\n",
        "Images\n",
        '"Best" photos;;\n;;\n',
        '"Two\nlines",,\n',
        "Exported:,today\nSource:,https://example.com\n",
        "# Source: a.png, b.png, c.png, d.png\n# Fields: x,id,image,question\n",
        "Key,Input,\n",
    ],
)
def test_lines_above_the_header_are_skipped_and_named(tmp_path, title, delimiter):
    path = saved(tmp_path / "a.csv", title + FRAME.to_csv(index=False, sep=delimiter))
    assert gist(read(path)) == GIST
    assert f"The header of a.csv is on line {title.count(chr(10)) + 1}." in notices(path)


def test_a_header_with_no_known_name_is_found_by_its_shape_or_by_the_key(tmp_path):
    expected = [{"name": "a", "text": "b"}]
    assert rows(saved(tmp_path / "a.csv", "My list\nname,text\na,b\n")) == expected
    assert rows(saved(tmp_path / "a.csv", "My list,today\nname,text\na,b\n"), input={"skip_lines": 1}) == expected


def test_a_row_above_the_header_is_not_taken_for_a_title(tmp_path):
    with pytest.raises(UsageError, match="line 1 holds an image's address"):
        read(saved(tmp_path / "a.csv", "/c.png\n" + TEXTS["csv"]))


def test_a_clean_table_keeps_every_row_even_if_its_cells_look_like_headers_or_comments(tmp_path):
    chance = random.Random(0)
    for _ in range(150):
        names = chance.sample(["#", "kind", "task", "answer", "question", "image"], chance.randint(1, 4))
        cells = [chance.choices(["id", "video", "messages", "# a", "b, c", "d\ne", "7"], k=len(names)) for _ in "abc"]
        path = saved(tmp_path / "a.csv", pd.DataFrame(cells, columns=names).to_csv(index=False))
        prompt = "".join(f"{{{{ {name} }}}}" for name in names if name != "#")
        if prompt:
            assert rows(path, prompt={"user": prompt}) == pd.read_csv(path, dtype=str).to_dict("records")


def test_comments_in_jsonl_and_markdown_fences_are_no_rows(tmp_path):
    path = saved(tmp_path / "a.jsonl", f"```json\n// exported today\n# by me\n{TEXTS['jsonl']}```\n")
    assert (gist(read(path)), "are not rows" in notices(path)) == (GIST, True)
    assert gist(read(saved(tmp_path / "a.csv", f"```csv\n{TEXTS['csv']}```\n"))) == GIST


def test_a_merged_cell_is_in_each_row_and_column_that_it_covers(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        merged = {"A1:C1": "Shelf photos", "A2:A3": "image", "B2:C2": "Texts", "A4:A6": "a.png", "B5:C6": "both"}
        for cells, value in (merged | {"A8:A9": "b.png", "B8:B9": "tall"}).items():
            sheet.merge_range(cells, value)
        for cell, value in {"B3": "question", "C3": "hint", "D3": "n", "B4": "q", "B7": "r", "D5": 1, "D6": 2}.items():
            sheet.write(cell, value)
    assert [list(row.values()) for row in rows(path)] == [
        ["a.png", "q", None, None],
        ["a.png", "both", "both", 1],
        ["a.png", "both", "both", 2],
        [None, "r", None, None],
        ["b.png", "tall", None, None],
    ]


@pytest.mark.parametrize(
    "notes",
    [[["Ask Ann."]], [["Made by", "Ann"], ["On", "Monday"]], [["image", "A path"], ["question", "What to ask"]]],
)
def test_a_sheet_of_notes_is_skipped_and_named(tmp_path, notes):
    path = workbook(tmp_path / "a.xlsx", Notes=notes, Rows=[["Shelf photos"], [], HEADER, *CELLS])
    assert gist(read(path)) == GIST
    assert "its sheet Rows. Not read: Notes" in notices(path)
    assert "from 'Shelf photos' on" in notices(path)


@pytest.mark.parametrize("second", [[["question"], ["Why?"]], [["Foto", "Frage"], ["c.png", "Warum?"]]])
def test_two_sheets_that_could_hold_rows_need_the_key(tmp_path, second):
    path = workbook(tmp_path / "a.xlsx", May=[HEADER, *CELLS], June=second, Notes=[["Ask Ann."]])
    with pytest.raises(UsageError, match=r"several sheets.*input\.sheet to one of: May, June$"):
        read(path)
    with pytest.raises(UsageError, match="has no sheet July"):
        read(path, input={"sheet": "July"})
    assert gist(read(path, input={"sheet": "May"})) == GIST


def test_a_cell_is_what_excel_shows_and_an_error_is_no_question(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for line, cells in enumerate([["question", "n"], ["one\r\ntwo"], ["question", "n"], ["q"]]):
            sheet.write_row(line, 0, cells)
        sheet.write_formula("B2", "=7", value=7.0)
        for cell in ("B4", "A5"):
            sheet.write_formula(cell, "=NA()", value="#N/A")
    first, second, failed = rows(path)
    assert (json.dumps(first), second) == ('{"question": "one\\ntwo", "n": 7}', {"question": "q", "n": "#N/A"})
    assert failed == "line 5 of a.xlsx has the error #N/A as question"
