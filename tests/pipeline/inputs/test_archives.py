"""Compressed tables, zips, and tars whose members have dots in their names."""

import bz2
import io
import json
import lzma
import tarfile
import zipfile
from functools import partial

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.core.errors import UsageError
from tests.support.documents import write_pdf
from tests.support.inputs import gist, read
from tests.support.jobs.echo import run_echo, stored, write_jsonl
from tests.support.models.chats import encoded, picture

HI = {"prompt": {"user": "Hi"}}
CODECS = {
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": partial(pa.compress, codec="zstd", asbytes=True),
    "lz4": partial(pa.compress, codec="lz4", asbytes=True),
}


def png(width):
    return encoded(picture(0, (width, 9)))


def tar(members):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("codec", CODECS)
@settings(max_examples=15)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5), st.integers(1, 9))
def test_a_compressed_table_reads_as_the_plain_one_and_is_refused_if_cut(tmp_path_factory, codec, questions, cut):
    path = tmp_path_factory.mktemp(codec) / f"rows.jsonl.{codec}"
    frames = [CODECS[codec](json.dumps({"question": text}).encode() + b"\n") for text in questions]
    path.write_bytes(b"".join(frames))  # as parallel compressors write
    assert list(gist(read(path.parent)).values()) == [[text] for text in questions]
    path.write_bytes(b"".join(frames)[:-cut])
    with pytest.raises(UsageError, match="cannot read"):
        read(path)


def test_a_zip_is_a_folder_and_a_member_that_changes_is_done_again(tmp_path):
    members = {"cats/a.png": png(1), "b.png": png(2), "__MACOSX/cats/._a.png": b"\0"}
    members["c.pdf"] = write_pdf(tmp_path / "c.pdf", 2).read_bytes()
    run_echo(tmp_path, path := zipped(tmp_path / "photos.zip", members), **HI)
    assert run_echo(tmp_path, zipped(path, members | {"b.png": png(3)}), **HI).skipped == 3
    pages = {f"c.pdf#page={page}": "Hi 200x400" for page in (1, 2)}
    replies = {key: row["response"] for key, row in stored(tmp_path / "out").items()}
    assert replies == {"cats/a.png": "Hi 1x9", "b.png": "Hi 3x9"} | pages


def test_zips_in_a_folder_a_table_in_a_zip_and_cells_that_point_into_one(tmp_path):
    row = {"id": "x", "question": "q", "file_name": "a.png"}
    zipped(tmp_path / "1.zip", {"a.png": png(1), "metadata.jsonl": json.dumps(row)})
    assert gist(read(tmp_path)) == gist(read(tmp_path / "1.zip")) == {"x": ["q", f"{tmp_path}/1.zip/a.png"]}
    path = write_jsonl(
        tmp_path / "rows.jsonl", [{"id": name, "question": "q", "image": name} for name in ("a.png", "b")]
    )
    result = run_echo(tmp_path, path, input={"image_root": f"{tmp_path}/1.zip"})
    assert (stored(tmp_path / "out")["a.png"]["response"], result.errors) == ("q 1x9", {"fetch: not_found": 1})


def test_a_zip_in_an_object_store(tmp_path, s3):
    s3.files.pipe(
        "bucket/zipped/a.zip", zipped(tmp_path / "a.zip", {f"{n}.png": png(n) for n in range(1, 30)}).read_bytes()
    )
    run_echo(tmp_path, "s3://bucket/zipped/a.zip", **HI)
    assert [stored(tmp_path / "out")[f"{n}.png"]["response"] for n in range(1, 30)] == [
        f"Hi {n}x9" for n in range(1, 30)
    ]


def test_a_zip_that_is_cut_or_whose_member_is_over_the_limit(tmp_path):
    path = zipped(tmp_path / "a.zip", {"a.png": bytes(10**7)})
    assert run_echo(tmp_path, path, fetch={"max_bytes": 10**6}, **HI).errors == {"fetch: too_large": 1}
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UsageError, match="damaged or cut short"):
        read(path, **HI)


@pytest.mark.parametrize(
    ("names", "samples"),
    [
        ("shot.1.jpg shot.1.txt shot.2.jpg shot.2.txt shot.3.jpg", {"shot.1": 1, "shot.2": 1, "shot.3": 1}),
        ("2024.01.05.jpg 2024.01.06.jpg", {"2024.01.05": 1, "2024.01.06": 1}),
        ("a.jpg a.txt a.Copy.jpg a.Copy.txt", {"a": 1, "a.Copy": 1}),
        ("a.left.jpg a.right.jpg a.json b.0.jpg b.1.jpg b.txt", {"a": 2, "b": 2}),
        ("a.left.jpg a.right.jpg b.jpg b.caption.txt", {"a": 2, "b": 1}),
    ],
)
def test_dots_in_a_tars_names_merge_no_samples_and_split_none(tmp_path, names, samples):
    (path := tmp_path / "a.tar.zst").write_bytes(CODECS["zst"](tar((name, b"{}") for name in names.split())))
    assert {key: len(record.images) for key, record in read(path, **HI).items()} == samples


@settings(max_examples=40)
@given(st.lists(st.from_regex(r"[ab](\.[0-9a]{1,2}){0,2}", fullmatch=True), min_size=1, max_size=6, unique=True))
def test_each_image_keeps_its_own_text_whatever_dots_its_name_has(tmp_path_factory, stems):
    members = [(f"{stem}.{ending}", stem.encode()) for stem in sorted(stems) for ending in ("jpg", "txt")]
    (path := tmp_path_factory.mktemp("tar") / "a.tar").write_bytes(tar(members))
    assert gist(read(path, prompt={"user": "{{ txt }}"})) == {stem: [stem, stem.encode()] for stem in stems}


def test_a_member_that_is_there_twice_fails_its_sample(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(tar([("a.jpg", b"1"), ("a.jpg", b"2"), ("b.jpg", b"3")]))
    assert gist(read(path, **HI)) == {"a": "bad_row", "b": ["Hi", b"3"]}
