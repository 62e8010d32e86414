"""The input's rows beside an output folder's: which need doing, which errors must go, and whether it all adds up."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.planning import joins
from pipeline.planning.input_index import Surveyed
from pipeline.planning.planner import Planner
from pipeline.planning.stored_index import StoredGroup, Wanted, index_stored
from pipeline.planning.work import RETRY, TODO, TOUCHED, Work
from pipeline.store import rewriting, schema
from pipeline.store.id_index import Index, Keys, entries, keys_of, merged
from pipeline.store.output import Folder, Output

_ALL_STAY = Wanted()


@dataclass(frozen=True)
class Audit:
    done: int = 0
    failed: int = 0
    filtered: int = 0
    missing: int = 0
    doubled: int = 0
    unlisted: int = 0  # results whose ids the input does not have
    outdated: int = 0  # those of them that a step made before it was changed


def sides_of(surveyed: list[Surveyed], stored: list[StoredGroup]) -> tuple[joins.Sides, list[joins.Range]]:
    rows = sum(one.findings.rows for one in surveyed) + sum(group.rows for group in stored)
    return joins.Sides([one.index for one in surveyed], [group.index for group in stored]), joins.ranges_for(rows)


class Ledger:
    def __init__(
        self, output: Output, planner: Planner, fresh: bool, retry_all: bool = True, wanted: Wanted = _ALL_STAY
    ) -> None:
        """With `fresh`, whatever the folder holds is to be discarded."""
        self._output = output
        self._planner = planner
        self._retry_all = retry_all
        self._wanted = wanted
        self._dropped: dict[Folder, Keys] = {}
        self.fresh = fresh
        self.counts = Counter[str]()  # as `joins.decide` names them
        self.repeated = keys_of([])  # one of the keys that the input has twice

    @property
    def empty(self) -> bool:
        return self.fresh or not any(map(self._output.parts, schema.OUTCOMES))

    def decide(self, surveyed: list[Surveyed]) -> list[tuple[Work, int]]:
        """For each shard: the rows that have no outcome to keep, and the number of touched ones, which have."""
        planner = self._planner
        sides, ranges = sides_of(surveyed, [] if self.fresh else index_stored(self._output, planner, self._wanted))
        tasks = [(buckets, planner.scratch(self._output)) for buckets in ranges]
        decided = planner.map(partial(joins.decide, sides, self._retry_all), tasks)
        self.counts = sum((one.counts for one in decided), Counter())
        self.repeated = merged(one.repeated for one in decided)[:1]
        self._dropped["errors"] = merged(one.dropped_errors for one in decided)
        self._dropped["skipped"] = merged(one.dropped_skips for one in decided)
        plans, found = tuple(one.plan for one in decided if one.plan), []
        for number, states in enumerate(np.sum([part.by_shard for part in decided], axis=0).tolist()):
            one = surveyed[number]
            source = partial(joins.gather, plans, number) if sides.stored else one.index.entries
            source = source if planner.is_large else partial(np.asarray, source())
            work = Work(one.shard, source, states[TODO] + states[RETRY], states[RETRY], replies=one.replies)
            found.append((work, states[TOUCHED]))
        return found

    def drop_errors(self) -> None:
        """Removes the errors and skipped rows that are about to be done again, or have left the input."""
        for folder, keys in self._dropped.items():
            if self.fresh or (folder == "errors" and self._retry_all):
                if parts := self._output.parts(folder):
                    self._output.remove_parts(folder, parts, schema.OUTCOMES[folder])
            elif len(keys):
                dropped = Index([entries(keys)])
                rewriting.keep_rows(self._output, folder, lambda some, gone=dropped: ~gone.find(some)[0])  # type: ignore[misc]

    def audit(self, surveyed: list[Surveyed]) -> tuple[Audit, dict[str, int]]:
        """Counts every stored id against the input's. Also gives the errors by cause."""
        stored = index_stored(self._output, self._planner, Wanted(self._wanted.settings))
        sides, ranges = sides_of(surveyed, stored)
        counts = sum(self._planner.map(partial(joins.audit, sides), ranges), Counter())
        return Audit(**counts), dict(sum((Counter(group.causes) for group in stored), Counter()).most_common())
