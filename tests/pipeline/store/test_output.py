"""Writing and reading parts."""

import threading

import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileOpener

from pipeline.store.files import Output, Part
from pipeline.store.parts import add_part
from tests.support.jobs.echo import write_jsonl
from tests.support.jobs.outputs import write_output


@pytest.mark.long
def test_over_2_gib_of_embedded_images_read_back(tmp_path):
    image = {"bytes": bytes(2**25), "path": None}
    add_part(Output(str(tmp_path)), "", "result", "a", ({"id": str(n), "images": [image]} for n in range(66)), False)
    table = pq.read_table(tmp_path / "data", use_threads=False)
    assert (table.num_rows, table["images"][65][0].as_py() == image) == (66, True)
    assert table.nbytes > 2**31


def test_parts_are_read_on_the_callers_thread_since_arrows_own_can_abort_the_exit(tmp_path, monkeypatch):
    output = write_output(write_jsonl(tmp_path / "rows.jsonl", [{"question": "what"}]), tmp_path / "out", {})
    (part,) = tmp_path.glob("out/data/*")
    read, threads = LocalFileOpener.read, set()
    monkeypatch.setattr(LocalFileOpener, "read", lambda *given: threads.add(threading.get_ident()) or read(*given))
    assert len(list(Part(output.folder, f"data/{part.name}", 0).batches())) == 1
    assert threads == {threading.get_ident()}
