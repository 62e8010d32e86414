"""The Ray Data graph, on a real Ray."""

import pytest
import ray.data

from pipeline.config.parts import make_job
from pipeline.execution.block import Block
from pipeline.execution.ray import graph
from tests.support.echo import EchoJob, write_jsonl
from tests.support.harness import make_config
from tests.support.inputs import survey


@pytest.mark.ray
@pytest.mark.filterwarnings("ignore:The serialized size of your read function")
def test_a_file_with_more_rows_than_fit_a_small_ray_task_is_read(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", ({"id": n, "question": "q"} for n in range(70_000)))
    config = make_config(path=path, output=tmp_path / "out")
    source = graph._Source(make_job(config, None, EchoJob), survey(config).work, 4)
    with ray.data.DataContext.current(graph._context()):
        first = ray.data.read_datasource(source, override_num_blocks=1).take_batch(1, batch_format="pyarrow")
    assert [record.id for record in Block.from_arrow(first).records] == ["0", "1", "2", "3"]
