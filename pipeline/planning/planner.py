"""Where planning runs: in this process for a small job, and as tasks on a cluster for a large one."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from pipeline.sources.listing import Listing
from pipeline.sources.options import InputOptions
from pipeline.sources.row import Shard
from pipeline.sources.splitting import size_of, split
from pipeline.store.output import Output
from pipeline.store.shelf import Shelved, clear_index, name_for
from stages.core.units import GIB

T = TypeVar("T")
R = TypeVar("R")
Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # keeps the order
MOST_ROWS_HERE = 50_000
_MOST_BYTES_HERE = 2 * GIB


class TooLargeError(Exception):
    """Planning must start again, as for a large job."""


class Planner:
    def __init__(
        self,
        listing: Listing,
        options: InputOptions,
        start_tasks: Callable[[Shard], Map] | None = None,
        may_write: bool = False,
    ) -> None:
        """`start_tasks` gives a `map` that runs on a cluster. Without `may_write`, no job counts as large."""
        self.listing = listing
        self.shards = listing.shards
        self.is_large = False
        self.tasks: Map | None = None
        self.rows_left_here = MOST_ROWS_HERE if may_write else None
        self._options = options
        self._start_tasks = start_tasks
        self._kept: dict[str, set[str]] = {}  # the cached names that still hold, by output
        self._serial = secrets.token_hex(8)

    @property
    def has_many_bytes(self) -> bool:
        return not self._options.limit and sum(map(size_of, self.shards)) > _MOST_BYTES_HERE

    def grow(self) -> None:
        self.is_large, self.rows_left_here = True, None
        self.tasks = self._start_tasks(self.shards[0]) if self._start_tasks else None
        self.shards = [span for spans in self.map(partial(split, options=self._options), self.shards) for span in spans]

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return list((self.tasks or map)(function, items))

    def cached(self, output: Output, kind: str, *made_from: object) -> Shelved:
        """A place for what a later run may use too."""
        if not self.is_large:
            return Shelved(None, "")
        self._kept.setdefault(output.address, set()).add(name := name_for(kind, *made_from))
        return Shelved(output, name)

    def scratch(self, output: Output) -> Shelved:
        """A place for this run alone."""
        return Shelved(output if self.is_large else None, f"plan-{self._serial}-{secrets.token_hex(8)}")

    def forget(self, output: Output, kind: str) -> None:
        self._kept[output.address] = {name for name in self._kept.get(output.address, ()) if not name.startswith(kind)}

    def clear(self, output: Output) -> None:
        if self.is_large:
            clear_index(output, self._kept.get(output.address, ()))
