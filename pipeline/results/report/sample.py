"""Chooses the rows that the page shows. It goes by the hashes of their ids, so it is fair, and the same each time."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest

from pipeline.results.results import Results


def sample(outputs: list[Results], changed: list[list[str]], size: int) -> list[str]:
    """Those that matter most come first: up to a third are failures, of every cause, and a third won or lost."""
    by_cause, lowest = defaultdict[tuple[str, str], list[str]](list), f"min_by(id, md5_number(id), {size})"
    for one in outputs:
        query = f"select stage, error, {lowest} from {one.rows('error', 'not_run')} group by all order by 1, 2"
        for stage, error, ids in one.database.all(query):
            by_cause[stage, error] += ids
    failures, differing = (_in_turn(kinds, size) for kinds in (by_cause.values(), changed))
    results = _in_turn(
        [one.database.value(f"select {lowest} from {one.rows('result')}") or [] for one in outputs], size
    )
    return list(dict.fromkeys([*failures[: size // 3], *differing[: size // 3], *results, *failures]))[:size]


def _in_turn(kinds: Iterable[Iterable[str]], count: int) -> list[str]:
    turns = zip_longest(
        *(heapq.nsmallest(count, ids, key=lambda one: hashlib.sha256(one.encode()).digest()) for ids in kinds)
    )
    return list(dict.fromkeys(row_id for row_id in chain.from_iterable(turns) if row_id is not None))
