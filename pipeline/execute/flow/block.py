"""Rows that travel together, and their form in Ray Data. They carry no pixels.

A block is one Arrow row, so Ray can neither split nor regroup it: each task has one output, and a retry can only
repeat it whole. The rows are pickled on purpose, so an image that several of them share is sent once.
"""

import pickle
from dataclasses import dataclass, field

import pyarrow as pa

from pipeline.execute.row import ActiveRow
from stages.core.meter import Metrics


@dataclass
class Block:
    rows: list[ActiveRow] = field(default_factory=list)
    metrics: Metrics = field(default_factory=Metrics)

    def to_arrow(self) -> pa.Table:
        return pa.table({"body": pa.array([pickle.dumps(self, protocol=5)], pa.large_binary())})

    @staticmethod
    def from_arrow(table: pa.Table) -> "Block":
        assert table.num_rows == 1, "Ray regrouped blocks"
        return pickle.loads(table["body"][0].as_buffer())
