"""A few rows that travel together, and their form in Ray Data.

A block is one Arrow row, so Ray can neither split nor regroup it: each task has one output, and a retry can only
repeat it whole. The rows are pickled on purpose, with their arrays out of band. An image that several rows share
is thus sent once, and the next stage reads pixels straight from the object store.
"""

import pickle
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from pipeline.execute.row import ActiveRow
from stages.core.meter import Metrics

_ALIGNMENT = 64


@dataclass
class Block:
    rows: list[ActiveRow] = field(default_factory=list)
    metrics: Metrics = field(default_factory=Metrics)

    def to_arrow(self) -> pa.Table:
        arrays: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(self, protocol=5, buffer_callback=arrays.append)
        pieces = [memoryview(pickled), *(array.raw() for array in arrays)]
        parts = [np.frombuffer(part, np.uint8) for piece in pieces for part in (piece, bytes(-len(piece) % _ALIGNMENT))]
        body = pa.allocate_buffer(sum(map(len, parts)))  # Arrow's pool has memory that is already paged in
        np.concatenate(parts, out=np.frombuffer(body, np.uint8))
        offsets = pa.py_buffer(np.array([0, len(body)], np.int64))
        return pa.table(
            {
                "sizes": pa.array([[len(piece) for piece in pieces]], pa.list_(pa.int64())),
                "body": pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, body]),
            }
        )

    @staticmethod
    def from_arrow(table: pa.Table) -> "Block":
        assert table.num_rows == 1, "Ray regrouped blocks"
        column = next(chunk for chunk in table["body"].chunks if len(chunk))
        _, offsets, body = column.buffers()
        start = int(np.frombuffer(offsets, np.int64)[column.offset])
        pieces = []
        for size in table["sizes"][0].as_py():
            pieces.append(body.slice(start, size))
            start += size + -size % _ALIGNMENT
        return pickle.loads(pieces[0], buffers=pieces[1:])
