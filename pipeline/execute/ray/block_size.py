"""Sizes blocks by the job's pace. Each costs the driver the same, and is committed only when all its rows end."""

import math
import time
from collections.abc import Iterator
from itertools import count, repeat

from pipeline.execute.ray import internals
from pipeline.execute.ray.actors.starting import ActorConfig
from pipeline.execute.resources import FEWEST_BLOCK_ROWS, ResourcePlan
from stages.core.units import MIB

_SECONDS = 2  # of one engine's work
_MOST_ROWS = 1024
_MOST_BYTES = 32 * MIB  # of finished rows, which may embed their images
_MEMORY_SECONDS = 60
_ROUNDS = 2  # of all that the engines hold, into which the rest of the job is cut, so that they end together


class BlockSize:
    """The driver's side."""

    def __init__(self, config: ActorConfig, plan: ResourcePlan) -> None:
        self.rows = plan.block_rows or FEWEST_BLOCK_ROWS
        self._config, self._plan = config, plan
        self._time, self._ended = time.monotonic(), 0
        self._rows = self._worked = 0.0  # of late

    def note(self, ended: int, row_bytes: float, left: int, engines: int) -> None:
        """`ended` are the rows so far, and `engines` those that are at work."""
        seconds, self._time = time.monotonic() - self._time, time.monotonic()
        kept = math.exp(-seconds / _MEMORY_SECONDS)
        self._rows, self._worked = kept * self._rows + ended - self._ended, kept * self._worked + seconds * engines
        self._ended = ended
        if self._plan.block_rows or not (row_bytes and self._worked):
            return
        even = left / (_ROUNDS * self._plan.engine.most * self._plan.engine_blocks)
        wanted = min(_SECONDS * self._rows / self._worked, _MOST_BYTES / row_bytes, even, _MOST_ROWS)
        if (wanted := max(FEWEST_BLOCK_ROWS, 2 ** round(math.log2(max(1, wanted))))) != self.rows:
            self.rows = wanted
            internals.kv_put(self._config.key("block rows"), b"%d" % wanted)


def block_sizes(config: ActorConfig, plan: ResourcePlan, task: str) -> Iterator[int]:
    """A read task's side. The sizes that it takes are recorded, so a retry of it cuts the very same blocks."""
    if plan.block_rows:
        yield from repeat(plan.block_rows)
    for number in count():
        now = internals.kv_get(config.key("block rows")) or b"%d" % FEWEST_BLOCK_ROWS
        yield int(internals.kv_setdefault(config.key(f"block rows/{task}/{number}"), now))
