"""Exporting replies that follow a JSON schema."""

import csv

from pipeline.config.loading import load_config
from pipeline.results.export.destination import Destination
from pipeline.results.export.formats import export
from tests.support.jobs.echo import write_jsonl
from tests.support.jobs.outputs import write_output
from tests.support.models.chats import PHOTOS

TAGS = load_config([str(PHOTOS.parent.parent / "configs/tagging.yaml")]).generation.json_schema


def test_flat_exports_give_each_field_a_column(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"id": key, "question": "q", "colour": "mine"} for key in "ab"])
    replies = {"a": '{"colour": "red", "id": 3, "subject": "=1+1"}', "b": ('{"colour": "bl', "length")}
    output = write_output(path, tmp_path / "out", replies, generation={"json_schema": TAGS, "logprobs": True})
    export(output, Destination(str(tmp_path / "flat.csv")), "csv")
    with (tmp_path / "flat.csv").open(encoding="utf-8-sig") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    names = ("input_colour", "colour", "response_id", "subject")
    assert [[rows[key][name] for name in names] for key in "ab"] == [
        ["mine", "red", "3", "'=1+1"],
        ["mine", "", "", ""],
    ]
    assert "mean_logprob" in rows["a"]
