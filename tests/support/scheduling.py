"""A pytest plugin that puts the tests into groups, each of which runs in one piece on one xdist worker.

The tests that share an embedded Ray are a group, and so is each other file. The longest groups start first.
"""

import gc
from contextlib import ExitStack

import pytest

_LONGEST = ["ray", "test_faults", "test_invariants", "test_conformance", "test_contract", "test_submit", "test_migrate"]
_LONGEST += ["test_progress", "test_signals", "test_store", "test_fake_cuda", "test_steps", "test_run", "test_sources"]
_stack = ExitStack()


@pytest.fixture
def group_stack():
    """What is entered here stays open until the last test of the group has ended."""
    return _stack


def _group_of(item):
    return "ray" if item.get_closest_marker("ray") else item.path.stem


def pytest_collection():
    gc.disable()  # importing torch and its like makes millions of lasting objects, which need no scanning


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    yield
    items.sort(key=lambda item: [*_LONGEST, _group_of(item)].index(_group_of(item)))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    if nextitem is None or _group_of(nextitem) != _group_of(item):
        _stack.close()
