"""Folders whose files make one table, written by the libraries that own them."""

import json
import os
import sys

import datasets
import deltalake
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.core.errors import UsageError
from tests.support.hub import DatasetHub
from tests.support.inputs import gist, notices, read
from tests.support.models.chats import encoded, picture
from tests.support.processes import panscan

PNG = encoded(picture(0))


def columns(path, **sections):
    return {key: json.loads(record.input) for key, record in read(path, **sections).items()}


def table(langs):
    ids = list(map(str, range(len(langs))))
    return pa.table({"id": ids, "question": ids, "lang": pa.array(langs, pa.string()), "year": [2024] * len(ids)})


def by_id(rows):
    return {row.pop("id"): row for row in rows.to_pylist()}


@settings(max_examples=15)
@given(st.lists(st.none() | st.text("aé /=%", min_size=1, max_size=4) | st.just("007"), min_size=1, max_size=4))
def test_a_hive_partition_is_a_column(tmp_path_factory, langs):
    folder = tmp_path_factory.mktemp("hive")
    ds.write_dataset(table(langs), folder, format="parquet", partitioning=["lang", "year"], partitioning_flavor="hive")
    assert columns(folder) == columns(f"{folder}/*/*/*.parquet") == by_id(table(langs))
    assert columns(next(folder.glob("*/*/*.parquet"))).items() <= by_id(table(langs)).items()


@pytest.mark.parametrize("vectors", ["false", "true"])
def test_a_delta_table_gives_its_live_rows_with_their_partitions(tmp_path, vectors):
    options = {"partition_by": ["lang"], "configuration": {"delta.enableDeletionVectors": vectors}}
    deltalake.write_deltalake(tmp_path, table(["de", "de", "a b/%", "fr", None]), **options)
    (delta := deltalake.DeltaTable(tmp_path)).delete("id = '1' or id = '3'")
    live = by_id(pa.table(deltalake.QueryBuilder().register("t", delta).execute("select * from t").read_all()))
    assert columns(tmp_path) == columns(f"{tmp_path}/**/*.parquet") == live
    assert (sorted(live), list(columns(tmp_path / "lang=de"))) == (["0", "2", "4"], ["0"])
    assert "Not read" not in notices(tmp_path)


def test_a_table_with_a_log_that_cannot_be_followed_is_refused(tmp_path, monkeypatch):
    deltalake.write_deltalake(delta := tmp_path / "delta", table(["de", "fr"]), partition_by=["lang"])
    next(delta.glob("lang=de/*")).unlink()
    with pytest.raises(UsageError, match="lacks its file"):
        read(delta)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match="`delta` extra"):
        read(tmp_path)
    (tmp_path / "ice/metadata").mkdir(parents=True)
    (tmp_path / "ice/metadata/v1.metadata.json").write_text("{}")
    with pytest.raises(UsageError, match="Iceberg"):
        read(tmp_path / "ice")


def test_a_saved_dataset_gives_its_own_shards_and_a_split_can_be_chosen(tmp_path):
    def split(*ids):
        rows = {"id": ids, "question": ids, "image": [{"bytes": PNG, "path": None}] * len(ids)}
        return datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())

    both = datasets.DatasetDict(train=split("a", "b"), test=split("c"))
    both.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path).map(lambda row: {"question": "changed"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert (gist(read(tmp_path)), notices(tmp_path)) == ({name: [name, PNG] for name in "abc"}, "")
    assert list(read(tmp_path, input={"split": "test"})) == list(read(tmp_path / "test")) == ["c"]
    with pytest.raises(UsageError, match=r"splits of .*: test, train"):
        read(tmp_path, input={"split": "dev"})


CARD = b"""---
configs:
- {config_name: de, data_files: [{split: train, path: de/train-*}, {split: test, path: de/test-*}]}
- {config_name: fr, data_files: [{split: test, path: fr/test-*}]}
---
"""
FILES = {
    f"{name}-0.parquet": pd.DataFrame({"question": [name], "image": [PNG]}).to_parquet()
    for name in ("de/train", "de/test", "fr/test")
} | {"README.md": CARD}


def test_a_dataset_on_the_hub_by_name_config_and_split(tmp_path, server):
    server.routes = DatasetHub("some/photos", FILES)
    environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings = ["input.path=some/photos", "input.config=de", "input.split=test"]
    settings += ["model.name=m", "model.engine=openai", f"model.base_url={server.url}"]
    checked = panscan("check", *settings, env=environment, cwd=tmp_path)
    assert "The prompt of de/test-0.parquet#row=1" in checked.stdout, checked.stderr
    assert "1 row(s), all checked: 0 failed" in checked.stdout
    with pytest.raises(UsageError, match=r"on the hub, set input\.split"):
        read("some/photos")


def test_a_table_on_the_hub_names_its_own_files_and_no_local_one(tmp_path, server):
    (secret := tmp_path / "secret.png").write_bytes(PNG)
    rows = "".join(json.dumps({"question": "q", "image": image}) + "\n" for image in ("a.png", secret.as_uri()))
    server.routes = DatasetHub("some/list", {"rows.jsonl": rows.encode(), "a.png": PNG})
    environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings = ["input.path=hf://datasets/some/list/rows.jsonl", "model.name=m", "model.engine=openai"]
    checked = panscan("check", *settings, f"model.base_url={server.url}", env=environment, cwd=tmp_path)
    assert "2 row(s), all checked: 1 failed" in checked.stdout, checked.stderr
    assert "a downloaded table named a local file" in checked.stdout


def test_a_copy_of_a_hub_dataset_names_its_configs_and_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for name, content in FILES.items():
        (path := tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    assert gist(read(tmp_path / "copy", input={"config": "fr"})) == {"fr/test-0.parquet#row=1": ["fr/test", PNG]}
    with pytest.raises(UsageError, match=r"input\.config.*'de', 'fr'"):
        read(tmp_path / "copy", input={"split": "test"})
    with pytest.raises(UsageError, match=r"input\.split .*: train, test"):
        read(tmp_path / "copy", input={"config": "de"})
