"""Finding the input and reading its rows."""

import tracemalloc
from itertools import repeat

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.cli.check.sample import sample_of_input
from pipeline.config.parts import make_worker
from pipeline.config.recipe import steps_of
from pipeline.execute.step import Pass, Step
from pipeline.store.files import Output
from stages.core.errors import UsageError
from tests.support.inputs import read
from tests.support.jobs.echo import write_jsonl
from tests.support.models.chats import encoded, picture
from tests.support.models.harness import make_config

PNG = encoded(picture(0))


def files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(PNG)
    return root


def images_in(path, **options):
    records = read(path, prompt={"user": "Hi"}, input=options)
    return {key: record.images[0].address for key, record in records.items()}


def test_a_folder_gives_its_images_under_their_relative_paths(tmp_path):
    files(tmp_path, "b.JPG", "deep/a.png", ".DS_Store", "._b.JPG", "Thumbs.db", "b.txt", "__MACOSX/c.png", ".git/d.png")
    assert images_in(tmp_path) == {"b.JPG": f"{tmp_path}/b.JPG", "deep/a.png": f"{tmp_path}/deep/a.png"}


def test_a_glob_and_a_list_of_paths(tmp_path):
    root = files(tmp_path / "set [1]", "x/a.png", "x/b.jpg", "y/a.png")
    assert list(images_in(f"{root}/*/*.png")) == ["x/a.png", "y/a.png"]
    assert list(images_in(f"{root}/**/*.jpg")) == ["x/b.jpg"]
    assert list(images_in([f"{root}/x", f"{root}/y", f"{root}/y/a.png"])) == ["x/a.png", "x/b.jpg", "y/a.png"]


def test_linked_files_and_folders_are_followed_but_not_in_circles(tmp_path):
    elsewhere, root = files(tmp_path / "elsewhere", "a.png"), files(tmp_path / "root", "b.png")
    (root / "linked").symlink_to(elsewhere)
    (root / "circle").symlink_to(root)
    assert list(images_in(root)) == ["b.png", "linked/a.png"]


def test_an_fsspec_folder_and_relative_references_in_it():
    store = fsspec.filesystem("memory")
    store.pipe({"/set/images/a.png": PNG, "/set/t/rows.jsonl": b'{"question": "q", "image": "../images/a.png"}'})
    assert images_in("memory://set/images") == {"a.png": "memory://set/images/a.png"}
    assert images_in("memory://set/t/*.jsonl") == {"rows.jsonl#line=1": "memory://set/images/a.png"}


def test_the_output_folder_is_not_read_as_input(tmp_path):
    files(tmp_path, "a.png", "out/data/part.parquet")
    assert list(read(tmp_path, prompt={"user": "Hi"}, output=tmp_path / "out")) == ["a.png"]


def test_images_beside_a_table_are_ambiguous(tmp_path):
    files(tmp_path, "a.png", "rows.jsonl")
    with pytest.raises(UsageError, match=r"both images and tables such as rows\.jsonl"):
        images_in(tmp_path)
    assert list(images_in(tmp_path, format="images")) == ["a.png"]


def test_jsonl_and_parquet_give_the_same_records(tmp_path):
    rows = [{"id": "007", "question": "é?", "images": ["a.png", "/b.png"]}, {"id": "8", "question": "x", "images": []}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    records = read(write_jsonl(tmp_path / "rows.jsonl", rows))
    assert records == read(tmp_path / "rows.parquet")
    assert [image.address for image in records["007"].images] == [f"{tmp_path}/a.png", "/b.png"]


def test_a_limit_counts_across_files(tmp_path):
    for name in "abc":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"question": "q"}] * 2)
    assert list(read(tmp_path, input={"limit": 3})) == ["a.jsonl#line=1", "a.jsonl#line=2", "b.jsonl#line=1"]


def test_the_same_id_twice_is_reported_with_both_places(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "question": "q"}, {"id": 2, "question": "q"}])
    write_jsonl(tmp_path / "b.jsonl", [{"id": "2", "question": "q"}])
    with pytest.raises(UsageError, match=r"'2' appears twice, at a.jsonl#line=2 and b.jsonl#line=1"):
        read(tmp_path)
    assert len(read(tmp_path, input={"id": ""})) == 3


@pytest.mark.long
@pytest.mark.parametrize(
    "kind", ["parquet", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("jsonl", "json", "csv"))]
)
def test_a_table_is_never_held_whole(tmp_path, kind):
    rows = [{"question": f"{n} " + "x" * 200_000} for n in range(1000)]
    path = tmp_path / f"rows.{kind}"
    options = {"jsonl": {"orient": "records", "lines": True}, "json": {"orient": "records"}}.get(kind, {})
    getattr(pd.DataFrame(rows), f"to_{kind.removesuffix('l')}")(path, **options)
    config = make_config(path=path)
    tracemalloc.start()
    (step,) = steps_of(config)
    steps = Pass({step.name: Step(step.name, step.reading, make_worker(config, None))})
    with sample_of_input([step], Output(config.output.path)) as sample:
        source = sample._source
        lists = source.lists_of(f"select *, ['{step.name}'] as steps, [''] as failed_before from {source.table}")
        assert sum(len(block.rows) for work in lists.values() for block in steps.read(work, repeat(8))) == 1000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
