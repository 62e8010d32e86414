"""The tasks that match the input's ids with an output's. Each takes one range of keys, so none holds them all."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.planning.stored_index import LASTING_ERROR, RESULT, RETRYABLE_ERROR, SKIP, STALE_RESULT
from pipeline.planning.work import RETRY, TODO, TOUCHED
from pipeline.store.id_index import Keys, Mask
from pipeline.store.shelf import BUCKETS, ENTRY, Entries, Shelved

ENTRIES_PER_TASK = 2**20
Numbers = NDArray[np.intp]
Range = tuple[int, int]  # of buckets


def ranges_for(entries: int) -> list[Range]:
    step = max(1, BUCKETS * ENTRIES_PER_TASK // max(entries, ENTRIES_PER_TASK))
    return [(first, min(first + step, BUCKETS)) for first in range(0, BUCKETS, step)]


@dataclass(frozen=True)
class Sides:
    inputs: Sequence[Shelved]
    stored: Sequence[Shelved]


class _Match:
    """Numbers each distinct key, on both sides alike."""

    def __init__(self, sides: Sides, buckets: Range) -> None:
        (self.rows, self.shards), (self.stored, self.groups) = (
            _load(sides.inputs, buckets),
            _load(sides.stored, buckets),
        )
        words = np.concatenate([self.rows["key"], self.stored["key"]]).view(np.uint64).reshape(-1, 2)
        order = np.argsort(words[:, 0])
        steps = np.diff(words[order], axis=0) != 0
        if (steps[:, 1] & ~steps[:, 0]).any():  # two keys have the same first half
            steps = np.diff(words[order := np.lexsort(words.T)], axis=0) != 0
        numbers = np.zeros(len(words), np.intp)
        numbers[order[1:]] = np.cumsum(steps.any(axis=1))
        self.of_rows, self.of_stored, self.size = numbers[: len(self.rows)], numbers[len(self.rows) :], len(words)
        self.listed = np.bincount(self.of_rows, minlength=self.size)

    def is_in(self, *states: int) -> Mask:
        return np.isin(self.stored["state"], states)

    def times_stored(self, among: Mask) -> Numbers:
        """For each of the input's rows."""
        return np.bincount(self.of_stored[among], minlength=self.size)[self.of_rows]


def _load(indexes: Sequence[Shelved], buckets: Range) -> tuple[Entries, Numbers]:
    pieces = [index.entries(*buckets) for index in indexes]
    return np.concatenate([np.zeros(0, ENTRY), *pieces]), np.repeat(np.arange(len(pieces)), list(map(len, pieces)))


class Decided(NamedTuple):
    plan: Shelved | None  # the entries of the rows that need something, by shard
    by_shard: NDArray[np.int32]  # [shards, states]
    counts: Counter[str]
    repeated: Keys  # at most one
    dropped_errors: Keys
    dropped_skips: Keys


def decide(sides: Sides, retry_all: bool, given: tuple[Range, Shelved]) -> Decided:
    match = _Match(sides, given[0])
    rows, stored = match.rows, match.stored
    quick = np.zeros(match.size, np.uint64)
    quick[match.of_rows] = rows["quick"]
    unchanged = (match.listed[match.of_stored] > 0) & (quick[match.of_stored] == stored["quick"])
    is_result, is_error = match.is_in(RESULT, STALE_RESULT), match.is_in(LASTING_ERROR, RETRYABLE_ERROR)
    beside_a_result = np.bincount(match.of_stored[is_result], minlength=match.size)[match.of_stored] > 0
    stays = unchanged & ~beside_a_result & match.is_in(SKIP, *([] if retry_all else [LASTING_ERROR]))

    has_result, is_stale = match.times_stored(is_result) > 0, match.times_stored(match.is_in(STALE_RESULT)) > 0
    rows["state"] = np.select(
        [
            is_stale,
            match.times_stored(stays | (is_result & unchanged)) > 0,
            has_result,
            match.times_stored(is_error) > 0,
        ],
        [TODO, 0, TOUCHED, RETRY],
        TODO,
    )
    shards, needed = len(sides.inputs), rows["state"] > 0
    by_shard = np.bincount(4 * match.shards + rows["state"], minlength=4 * shards).reshape(-1, 4).astype(np.int32)
    counts = {"results": has_result, "stale": is_stale, "given_up": stays & is_error, "repeated": match.listed > 1}
    counts |= {"filtered": stays & ~is_error, "dropped": ~stays & ~is_result}
    return Decided(
        given[1].with_entries(rows[needed], match.shards[needed], shards) if sides.stored and needed.any() else None,
        by_shard,
        Counter({name: int(np.count_nonzero(mask)) for name, mask in counts.items()}),
        rows["key"][match.listed[match.of_rows] > 1][:1].copy(),
        stored["key"][is_error & ~stays & (not retry_all)],
        stored["key"][match.is_in(SKIP) & ~stays],
    )


def gather(plans: Sequence[Shelved], shard: int) -> Entries:
    return np.concatenate([np.zeros(0, ENTRY), *(plan.entries(shard, shard + 1) for plan in plans)])


def audit(sides: Sides, buckets: Range) -> Counter[str]:
    match = _Match(sides, buckets)
    results = match.is_in(RESULT, STALE_RESULT)
    done, failed, filtered = map(
        match.times_stored, (results, match.is_in(LASTING_ERROR, RETRYABLE_ERROR), match.is_in(SKIP))
    )
    times = done + failed + filtered
    counts = {"done": done, "failed": failed, "filtered": filtered, "missing": times == 0, "doubled": times > 1}
    counts["unlisted"] = results & (match.listed[match.of_stored] == 0)
    counts["outdated"] = match.is_in(STALE_RESULT)
    return Counter({name: int(np.sum(values)) for name, values in counts.items()})


def locate(sides: Sides, buckets: Range) -> set[tuple[int, int, int]]:
    """Each shard, with the group and the number of each part that holds a row of it."""
    match = _Match(sides, buckets)
    shard_of = np.full(match.size, -1)
    shard_of[match.of_rows] = match.shards
    places = np.column_stack([shard_of[match.of_stored], match.groups, match.stored["place"]])
    return set(map(tuple, np.unique(places[places[:, 0] >= 0], axis=0).tolist()))
