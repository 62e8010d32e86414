"""DuckDB over an output's parts."""

import os
import signal
import sys
import threading
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.store.files import Output, Part, UnreadableError
from pipeline.store.outages import waiting_for_stores
from pipeline.store.sql import Database


@pytest.fixture
def part(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**40, (4, 400_000))
    pq.write_table(pa.table(dict(zip("abcd", values, strict=True))), tmp_path / "a.parquet", row_group_size=2000)
    return Part(Output(str(tmp_path)), "a.parquet", (tmp_path / "a.parquet").stat().st_size), values


def test_threads_that_share_a_part_each_get_their_own_bytes(part):
    with Database() as database:
        query = f"select sum(a), sum(b), sum(c), sum(d) from ({database.select_from([part[0]])})"
        assert {database.all(query)[0] for _ in range(10)} == {tuple(part[1].sum(axis=1).tolist())}


def test_a_part_that_is_shorter_than_it_was_listed_is_named(part):
    with Database() as database, pytest.raises(UnreadableError, match=r"a\.parquet is damaged"):
        database.all(database.select_from([part[0]._replace(size=part[0].size + 10)]))


def test_ctrl_c_during_a_read_comes_through_duckdb_as_it_is(part):
    with (
        Database() as database,
        patch.object(Output, "read_range", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        database.all(database.select_from([part[0]]))


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_during_a_query_interrupts_the_run_and_does_not_fail_it(number, raised):
    before = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else lambda *_: sys.exit(143))
    try:
        with waiting_for_stores(1), Database() as database, pytest.raises(raised):
            threading.Timer(0.3, os.kill, (os.getpid(), number)).start()
            database.all("select sum(hash(range)) from range(3e9::bigint)")
    finally:
        signal.signal(number, before)
