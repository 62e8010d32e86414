"""Input, images and output on a real S3 API server."""

from itertools import count

import pytest
import s3fs

from pipeline.errors import RunFailedError
from pipeline.execution.ray import cluster
from pipeline.export.destination import Destination
from pipeline.export.formats import export
from pipeline.store.output import Output
from tests.support.chats import encoded, picture
from tests.support.echo import run_echo, stored
from tests.support.stores import s3_server


@pytest.fixture(scope="module")
def store():
    with s3_server() as server, cluster._environment(server.environment), cluster.connected():
        server.files = s3fs.S3FileSystem(use_listings_cache=False)
        server.files.mkdir("bucket")
        yield server


def replies(store, folder, tmp_path):
    store.files.get(
        f"bucket/{folder}/data", str(local := tmp_path / f"{len(list(tmp_path.iterdir()))}/data"), recursive=True
    )
    return {key: row["response"] for key, row in stored(local.parent).items()}


def test_a_folder_on_s3_is_done_to_s3_and_then_only_its_changed_objects(store, tmp_path):
    def put(name, width):
        store.files.pipe_file(f"bucket/photos/{name}", encoded(picture(0, (width, 5))))

    def run():
        return run_echo(tmp_path, "s3://bucket/photos", output="s3://bucket/out", prompt={"user": "Hi"})

    put("a b.png", 1)
    put("deep/c.png", 2)
    run()
    put("a b.png", 1)
    put("deep/c.png", 3)
    assert run().skipped == 1
    assert replies(store, "out", tmp_path) == {"a b.png": "Hi 1x5", "deep/c.png": "Hi 3x5"}
    assert store.copies == 0  # nothing is renamed
    assert "a-secret" not in store.files.cat_file("bucket/out/run.json").decode()
    export(Output("s3://bucket/out"), Destination("s3://bucket/captions"), "txt")
    assert store.files.cat_file("bucket/captions/deep/c.txt") == b"Hi 3x5\n"


def test_s3_errors_are_ridden_out_or_end_the_run_with_nothing_lost(store, tmp_path):
    store.files.pipe_file("bucket/set/a.png", encoded(picture(0, (4, 5))))
    store.files.pipe_file("bucket/set/rows.csv", b"id,question,image\n1,q,a.png\n2,r,s3://bucket/set/a.png\n")
    store.refuses = lambda method, path: method == "PUT" and "/part-" in path and "AccessDenied"
    with pytest.raises(RunFailedError, match="AccessDenied"):
        run_echo(tmp_path, "s3://bucket/set/rows.csv", output="s3://bucket/faulty")
    requests = count()
    store.refuses = lambda *_: next(requests) % 9 == 0 and "SlowDown"
    assert run_echo(tmp_path, "s3://bucket/set/rows.csv", output="s3://bucket/faulty").done == 2
    store.refuses = lambda *_: None
    assert replies(store, "faulty", tmp_path) == {"1": "q 4x5", "2": "r 4x5"}
