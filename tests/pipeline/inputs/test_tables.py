"""Tables and configs as spreadsheets, Windows and people save them."""

import csv
import gzip
import io
import json
import resource
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.loading import load_config
from pipeline.inputs.readers import json_stream
from stages.core.errors import UsageError
from tests.support.inputs import gist, read
from tests.support.jobs.echo import write_jsonl

ROWS = [
    {"id": "007", "question": 'Is it "red", or; blue?', "image": "/a.png"},
    {"id": "1e5", "question": "Two\nlines, caf\xe9 \u2028 \u732b", "image": "/b c.png"},
    {"id": "NA", "question": "None", "image": None},
    {"id": "1234567890123456789", "question": "=1+1", "image": "https://example.com/d.png"},
]
GIST = {row["id"]: [row["question"], *filter(None, [row["image"]])] for row in ROWS}
FRAME = pd.DataFrame(ROWS)
CLEAN = {
    "csv": FRAME.to_csv(index=False),
    "tsv": FRAME.to_csv(index=False, sep="\t"),
    "jsonl": FRAME.to_json(orient="records", lines=True, force_ascii=False),
    "json": FRAME.to_json(orient="records", indent=2, force_ascii=False) + "\n",
}
SAVED_AS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n \n", 1) + "\n\n",
    "no last newline": str.rstrip,
}


def saved(folder, name, content):
    content = content.encode() if isinstance(content, str) else content
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


@pytest.mark.parametrize("ending", ["", ".gz"])
@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("kind", CLEAN)
def test_every_text_format_reads_alike_however_it_was_saved(tmp_path, kind, way, ending):
    assert gist(read(saved(tmp_path, f"rows.{kind}{ending}", SAVED_AS[way](CLEAN[kind])))) == GIST


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_list_of_urls(tmp_path, way):
    text = SAVED_AS[way]("https://example.com/a,b.png\n# a remark\n  b.png \n")
    records = read(saved(tmp_path, "urls.txt.gz", text), prompt={"user": "Hi"})
    assert list(gist(records).values()) == [["Hi", "https://example.com/a,b.png"], ["Hi", f"{tmp_path}/b.png"]]


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_config_reads_alike_however_it_was_saved(tmp_path, way):
    text = "input:\n  path: x\nprompt:\n  user: |\n    caf\xe9\n    two\nmodel: {name: m}\noutput: {path: o}\n"
    assert load_config([str(saved(tmp_path, "job.yaml", SAVED_AS[way](text)))]).prompt.user == "caf\xe9\ntwo\n"


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_csv(index=False, sep=";"),
        FRAME.to_csv(index=False, sep="\t"),
        "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
        FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
        FRAME.to_csv(),
        FRAME.to_csv(index=False, header=[" ID ", " Question", "IMAGE "]),
        FRAME.assign(a=None, b=None).to_csv(index=False, header=[*FRAME, "", ""]) + ",,,,\n",
        FRAME[:2].to_csv(index=False) + "\ufeff" + FRAME[2:].to_csv(index=False),
    ],
    ids=["semicolons", "tabs", "sep line", "all quoted", "index", "headers", "empty cells", "two files joined"],
)
def test_csv_dialects(tmp_path, text):
    assert gist(read(saved(tmp_path, "rows.csv", text))) == GIST


def test_a_tsv_with_no_header_and_bare_quotes(tmp_path):
    path = saved(tmp_path, "cc.tsv", 'a cat\thttps://example.com/a.jpg\n"Hi" he said\thttps://example.com/b.jpg\n')
    with pytest.raises(UsageError, match=r"input\.header"):
        read(path)
    with pytest.raises(UsageError, match=r"line 2.*input\.quotes=false"):
        read(path, input={"header": ["question", "image"]})
    records = read(path, input={"header": ["question", "image"], "quotes": False})
    assert gist(records)["cc.tsv#row=2"] == ['"Hi" he said', "https://example.com/b.jpg"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,question\na,b\n", "question twice"),
        ("a.csv", "id;question,image\n", "input.delimiter"),
        ("a.csv", 'id,question\n1,"open\n2,b\n', "line 2 has a quote"),
        ("a.csv", "id,question\n", "no rows"),
        ("a.csv", "Exported: today, by me\nname,text\n1,q\n", "input.skip_lines"),
        ("a.json", CLEAN["json"][:-40], r"line \d+ is not JSON"),
        ("a.json", '[{"question": "a"}\n{"question": "b"}]', "line 2 lacks a comma"),
        ("a.json", json.dumps({"data": ROWS}), "one JSON object"),
        ("a.tar", b"not a tar" * 100, "cannot read"),
        ("a.parquet", b"PAR1 and no more", "cannot read"),
        ("a.xlsx", b"PK\x03\x04", "cannot read .* as excel"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
        ("a.bin", b"\0\1", "cannot tell the format"),
        ("a.csv", "id,ques\0tion\n1,q\n", "holds a NUL"),
    ],
    ids=lambda value: value if len(value) < 30 and isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_damaged_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(saved(tmp_path, name, content))


def test_a_gzip_file_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(CLEAN["jsonl"].encode())[:-12])
    with pytest.raises(UsageError, match=r"a\.jsonl\.gz"):
        read(tmp_path)


def test_a_bad_line_fails_alone_with_its_file_and_line(tmp_path):
    lines = b'{"question": "a"}\n\n{"question": \n[1]\n{"question": "caf\xe9"}\n{"question": "b"}\n'
    records = read(saved(tmp_path, "a.jsonl", lines), input={"encoding": "utf-8"})
    assert list(gist(records).values()) == [["a"], "bad_json", "bad_json", "bad_text", ["b"]]
    assert "a.jsonl#line=3" in records["a.jsonl#line=3"].failure.message
    records = read(
        saved(tmp_path, "a.csv", b"question,image\na,\nb, and c,/x.png\nd\ncaf\xe9,\n"), input={"encoding": "utf-8"}
    )
    assert list(gist(records).values()) == [["a"], "bad_row", "bad_row", "bad_text"]
    assert "line 3 of a.csv" in records["a.csv#row=2"].failure.message


def test_ids_that_are_json_numbers_are_kept_to_the_letter(tmp_path):
    ids = ["1e5", "1.10", "1234567890123456789", "0"]
    items = [f'{{"id": {name}, "question": "q"}}' for name in ids]
    assert list(read(saved(tmp_path, "a.jsonl", "\n".join(items)))) == ids
    assert list(read(saved(tmp_path, "a.json", f"[{','.join(items)}]"))) == ids


def test_keys_and_types_may_change_late_and_a_column_may_be_null_in_a_whole_file(tmp_path):
    late = {"question": 5, "label": {"a": [1]}, "image": "/a.png"}
    write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "label": 1}] * 10_001 + [late])
    pq.write_table(pa.table({"question": ["r"], "image": pa.nulls(1)}), tmp_path / "b.parquet")
    rows = gist(read(tmp_path))
    assert (len(rows), rows["a.jsonl#line=10002"], rows["b.parquet#row=1"]) == (10_003, ["5", "/a.png"], ["r"])


def test_a_file_with_no_ending_is_told_by_its_content(tmp_path):
    assert (
        gist(read(saved(tmp_path, "one", FRAME.to_parquet())))
        == gist(read(saved(tmp_path, "two", CLEAN["json"])))
        == GIST
    )


@pytest.mark.parametrize("kind", CLEAN)
def test_a_table_behind_a_signed_url(server, kind):
    server.routes[f"/rows.{kind}.gz?token=hunter2"] = gzip.compress(CLEAN[kind].encode())
    records = read(f"{server.url}/rows.{kind}.gz?token=hunter2")
    assert {key: row[0] for key, row in gist(records).items()} == {key: row[0] for key, row in GIST.items()}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=4),
    max_leaves=12,
)


@given(st.lists(JSON, max_size=6), st.sampled_from([None, 1]), st.integers(1, 40))
def test_an_array_gives_the_items_that_json_gives_wherever_the_reads_end(items, indent, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_CHUNK", chunk)
        found = json_stream.Items(io.StringIO(json.dumps(items, indent=indent)), 10**6)
        assert list(map(json.loads, found)) == items


def test_limits_fail_a_row_and_name_their_key(tmp_path):
    lines = [
        json.dumps({"question": "x" * 300_000}),
        '{"question": "q", "deep": ' + "[" * 70 + "]" * 70 + "}",
        '{"question": "q", "deep": ' + "[" * 100_000 + "]" * 100_000 + "}",
        json.dumps({"question": "q", "images": ["a.png"] * 1025}),
        json.dumps({"question": "<image 1>" * 1025, "image_1": "a.png"}),
        json.dumps({"question": "fine"}),
    ]
    path = saved(tmp_path, "a.jsonl", "\n".join(lines))
    *failed, fine = read(path, input={"max_line_length": 250_000}).values()
    keys = ["max_line_length", "max_nesting", "max_nesting", "max_images", "max_images"]
    assert [record.failure.message.rpartition("input.")[2][:-1] for record in failed] == keys
    assert not fine.failure
    raised = read(path, input={"max_nesting": 80, "max_images": 2000}).values()
    assert [bool(record.failure) for record in raised] == [False, False, True, False, False, False]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"q": "'), ("a.json", '[{"q": "'), ("a.csv", 'q\n"'), ("a.txt", "h")]
)
def test_a_line_larger_than_memory_is_refused_under_a_cap(tmp_path, name, start):
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress(start.encode()) + gzip.compress(b"x" * 2**24) * 80)
    run = subprocess.run(
        [sys.executable, "-m", "pipeline", "check", f"input.path={path}", "model.name=unused"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
    )
    assert (run.returncode, len(run.stderr.splitlines())) == (2, 1), run.stderr
    assert "input.max_line_length" in run.stderr
