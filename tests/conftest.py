import os
from functools import cache

import pytest
from hypothesis import settings

from pipeline.execution.ray import cluster
from tests.support import servers

os.environ.pop("RAY_ADDRESS", None)  # the tests start their own
# Test files run side by side, where niced workers would starve, and spinning threads would hold each other up.
os.environ.update(RAY_worker_niceness="0", OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a family's small checkpoint, built once. Any other name is a real model's."""
    from tests.support.families import BUILDERS

    return cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp(name)) if name in BUILDERS else name)


@pytest.fixture
def server():
    with servers.serving() as started:
        yield started


@pytest.fixture(scope="module")
def ray_cluster():
    """One embedded cluster for a module's runs."""
    with cluster.connected():
        yield
