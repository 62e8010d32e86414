"""A job on a real cluster whose nodes come and go."""

import re

import pytest

from tests.support.clusters import Cluster, kill_tree
from tests.support.echo import manifest
from tests.support.faults import Drill


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as started:
        yield started


@pytest.fixture
def joined(cluster):
    return cluster.environment | {"RAY_ADDRESS": cluster.address}


def test_a_job_waits_for_gpus_says_so_grows_onto_them_and_outlives_a_node(cluster, joined, tmp_path):
    drill = Drill(tmp_path, 1400, joined)
    with drill.start(
        "resources.gpus_per_engine=0.5",
        "resources.engine_actors=[1,3]",
        "resources.cpu_actors=1",
        "resources.block_rows=8",
        "resources.max_batch=8",
    ) as run:
        run.until(lambda: "waiting for 0.5 free GPU(s)" in run.stderr)
        with drill.crawling():
            first = cluster.add_node(gpus=1)
            run.until(drill.parts)
            cluster.add_node(gpus=1)
            run.until(lambda: len(cluster.titled("EngineActor")) == 3)
            kill_tree(first)
        assert run.wait() == 0, run.stderr
    drill.check()
    nodes = {re.search(r"_of_(\d+)", name)[1] for name in manifest(drill.output)["counts"] if "gpus_0" in name}
    assert len(nodes) == 2
