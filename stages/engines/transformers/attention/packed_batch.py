"""The tokens of one step, from many rows, end to end with no padding."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from stages.core.request import Array

TOKEN, SLOT, INDEX, RANGES = range(4)  # the rows of `PackedBatch.state`


class Segment(NamedTuple):
    """Several tokens of one row, or its first."""

    offset: int  # of the first, in the pack
    length: int
    past: int  # tokens of the row that are already stored


@dataclass(frozen=True)
class PackedBatch:
    """The singles come first, each one more token of a row, and then the segments."""

    # A column for each token: its id, its row's slot, its index in the row, three ranges for each reach of the
    # model's, and its position on each axis. So one copy takes all of it to the device.
    state: Tensor
    pasts: Array  # of the singles, on the host, and never 0. A CUDA graph must not depend on their values.
    segments: list[Segment]

    @property
    def singles(self) -> int:
        return len(self.pasts)

    def ranges(self, reach: int) -> Tensor:
        """[3, tokens], as `AttentionWindow.ranges` gives them."""
        return self.state[RANGES + 3 * reach : RANGES + 3 * reach + 3]
