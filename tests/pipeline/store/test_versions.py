"""A folder in format 1, under this release."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipeline.store import schema
from pipeline.store.output import Output
from tests.support.command import invoke
from tests.support.echo import manifest, run_echo, stored, write_jsonl


@pytest.fixture
def released(tmp_path, monkeypatch):
    """After each change to the folder, as a kill could leave it, its parts must have the same columns."""
    shutil.copytree(Path(__file__).with_name("release_0_1"), tmp_path, dirs_exist_ok=True)
    out, path = tmp_path / "output", tmp_path / "input/rows.jsonl"
    (out / "run.json").write_text((out / "run.json").read_text().replace("/data/model", f"{tmp_path}/model"))

    def watched(change):
        def checked(*arguments):
            assert len({tuple(pq.read_schema(part).names) for part in out.glob("data/*.parquet")}) <= 1
            return change(*arguments)

        return checked

    for name in ("writing", "remove"):
        monkeypatch.setattr(Output, name, watched(getattr(Output, name)))
    rows = [json.loads(line) for line in path.open()]
    write_jsonl(path, [row | {"question": "other"} for row in rows[:1]] + rows[1:] + [{"id": "new", "question": "q"}])
    return out, lambda **more: run_echo(tmp_path, path, output=out, fetch={"schemes": ["file"]}, **more)


def test_it_resumes_in_its_own_format_and_every_reader_opens_it(released, tmp_path):
    out, run = released
    assert (run().skipped, manifest(out)["format_version"], "new" in stored(out)) == (6, 1, True)
    assert {tuple(pq.read_schema(part).names) for part in out.glob("data/*")} == {tuple(schema.DATA_1.names)}
    commands = [["show", out, "new"], ["report", out]]
    commands += [["export", out, tmp_path / kind, "--format", kind] for kind in ("csv", "openai", "transformers")]
    assert [invoke(*map(str, command)).returncode for command in commands] == [0] * 5


def test_overwrite_brings_it_to_format_2(released):
    out, run = released
    assert (run(overwrite=True).skipped, manifest(out)["format_version"]) == (0, 2)
    assert pq.read_table(out / "data").column_names == schema.DATA.names


def test_overwrite_needs_no_earlier_part_to_be_readable(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"id": "a", "question": "q"}])
    run_echo(tmp_path, path)
    (part,) = (tmp_path / "out").glob("data/*")
    part.write_text("damaged")
    assert (run_echo(tmp_path, path, overwrite=True).done, list(stored(tmp_path / "out"))) == (1, ["a"])
