"""What an output folder holds: which rows need doing, which errors must go, and whether it all adds up."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.store import rewriting, schema
from pipeline.store.fingerprint import quick_halves
from pipeline.store.id_index import Index, Keys, Mask, entries, keys_of, merged
from pipeline.store.output import Folder, Output
from stages.core.record import Fingerprint


class Classified(NamedTuple):
    todo: Mask
    failed_before: Mask
    touched: Mask  # rows with results, which may have changed


@dataclass(frozen=True)
class Audit:
    done: int
    failed: int
    missing: int
    doubled: int
    unlisted: int  # results whose ids the input does not have
    causes: dict[str, int]


class Ledger:
    def __init__(self, output: Output, fresh: bool, retry_all: bool = True) -> None:
        """With `fresh`, whatever the folder holds is to be discarded."""
        self._output = output
        self.fresh = fresh
        self._results = self._index("data")
        self._failures = self._index("errors")
        self._lasting = Index() if retry_all else self._index("errors", lasting_only=True)
        pa.default_memory_pool().release_unused()

    @property
    def empty(self) -> bool:
        return not len(self._results) and not len(self._failures)

    @property
    def with_results(self) -> int:
        return int(np.count_nonzero(self._results.counts))

    @property
    def has_errors_to_drop(self) -> bool:
        return len(self._failures) > self.given_up

    @property
    def given_up(self) -> int:
        return int(np.count_nonzero(self._lasting.counts))

    def seen_twice(self) -> Keys:
        return merged([self._results.seen_twice(), self._failures.seen_twice()])

    def classify(self, keys: Keys, fingerprints: list[Fingerprint]) -> Classified:
        """Must be called exactly once for each batch of the input."""
        quick = b"".join(fingerprint.quick for fingerprint in fingerprints)
        has_result, failed = self._results.mark_seen(keys), self._failures.mark_seen(keys)
        self._lasting.mark_seen(keys[given_up := self._lasting.matches(keys, quick) & ~has_result])
        return Classified(~has_result & ~given_up, failed, has_result & ~self._results.matches(keys, quick))

    def has_results(self, keys: Keys) -> Mask:
        return self._results.find(keys)[0]

    def drop_errors(self) -> None:
        """Removes the errors of rows that are about to be retried, or have left the input."""
        rewriting.keep_errors(self._output, self._is_given_up)

    def audit(self, attempted: list[Keys]) -> Audit:
        """Counts every stored id against the input's. The ledger cannot be used afterwards."""
        tried = Index(entries(keys) for keys in attempted)
        # An id of the input that is not tried in this run was met in one of the others.
        indexes = [(tried, np.ones(len(tried), bool))]
        for index in (self._results, self._lasting):
            indexes.append((index, index.counts > 0))
            index.counts[:] = 0
        indexes[1][1][self._results.find(merged(attempted))[1]] = False
        stored: Counter[Folder] = Counter()
        listed: Counter[Folder] = Counter()
        for folder in schema.FOLDERS:
            for keys, _ in self._stored(folder, always=True):
                stored[folder] += len(keys)
                for index, in_input in indexes:
                    index.mark_seen(keys)
                    listed[folder] += int(np.count_nonzero(in_input[index.find(keys)[1]]))
        missing, doubled = (sum(_count(index.counts, in_input, n) for index, in_input in indexes) for n in (0, 2))
        causes = Counter(f"{row['stage']}: {row['error']}" for row in self._output.rows("errors", ["stage", "error"]))
        unlisted = stored["data"] - listed["data"]
        return Audit(listed["data"], listed["errors"], missing, doubled, unlisted, dict(causes.most_common()))

    def _is_given_up(self, keys: Keys) -> Mask:
        found, positions = self._lasting.find(keys)
        found[found] = self._lasting.counts[positions] > 0
        return found

    def _index(self, folder: Folder, lasting_only: bool = False) -> Index:
        return Index(entries(keys, quick_halves(stored)) for keys, stored in self._stored(folder, lasting_only))

    def _stored(
        self, folder: Folder, lasting_only: bool = False, always: bool = False
    ) -> Iterator[tuple[Keys, list[str]]]:
        for part in self._output.parts(folder) if always or not self.fresh else []:
            for batch in self._output.batches(part, ["id", "fingerprint", *(["retryable"] if lasting_only else [])]):
                if lasting_only:
                    batch = batch.filter([not retryable for retryable in batch["retryable"].to_pylist()])
                yield keys_of(batch["id"].to_pylist()), batch["fingerprint"].to_pylist()


def _count(counts: NDArray[np.uint8], among: Mask, value: int) -> int:
    return int(np.count_nonzero((counts == value) & among))
