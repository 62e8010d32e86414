"""Chooses the rows that the page shows. It goes by the hashes of their ids, so it is fair, and the same each time."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest

from pipeline.store.id_index import key_of
from pipeline.store.output import Output


def sample(outputs: list[Output], changed: list[list[str]], size: int) -> list[str]:
    """Those that matter most come first: up to a third are failures, of every cause, and a third won or lost."""
    by_cause = defaultdict[tuple[str, str], list[str]](list)
    for output in outputs:
        for row in output.rows("errors", ["id", "stage", "error"]):
            ids = by_cause[row["stage"], row["error"]]
            ids.append(row["id"])
            if len(ids) > 20 * size:
                ids[:] = _lowest(ids, size)
    failures, differing = (_in_turn(kinds, size) for kinds in (by_cause.values(), changed))
    results = _in_turn([(row["id"] for row in output.rows("data", ["id"])) for output in outputs], size)
    return list(dict.fromkeys([*failures[: size // 3], *differing[: size // 3], *results, *failures]))[:size]


def _lowest(ids: Iterable[str], count: int) -> list[str]:
    return heapq.nsmallest(count, ids, key=key_of)


def _in_turn(kinds: Iterable[Iterable[str]], count: int) -> list[str]:
    turns = zip_longest(*(_lowest(ids, count) for ids in kinds))
    return list(dict.fromkeys(row_id for row_id in chain.from_iterable(turns) if row_id is not None))
