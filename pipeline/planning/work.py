"""A shard's rows that need doing, and reading them as records."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pipeline.planning.records import RecordMaker
from pipeline.planning.replies import Outcome, with_replies
from pipeline.sources.options import ReadOptions
from pipeline.sources.reading import read_shard
from pipeline.sources.row import Row, Shard
from pipeline.store.id_index import Keys, contains, key_of, keys_of, merged
from pipeline.store.shelf import Entries, Shelved
from stages.core.record import Record

# The states of an input row's entry. A row with none needs nothing.
TODO, RETRY, TOUCHED = 1, 2, 3
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Work:
    """It names its rows without holding them, so the driver's memory does not grow with them."""

    shard: Shard
    entries: Callable[[], Entries]  # of the rows to do. One that was added since the survey waits for the next run.
    rows: int
    retries: int = 0
    changed: Keys | None = field(default_factory=lambda: keys_of([]))  # which touched rows to do; None for all
    replies: Shelved | None = None  # of the steps that it reads
    go_ahead: Shelved | None = None  # what a shard that is not yet surveyed waits for
    of_steps: tuple["Work | None", ...] = ()  # where several steps share a pass

    @classmethod
    def of(cls, shard: Shard, entries: Entries, replies: Shelved | None = None) -> "Work":
        return cls(shard, partial(np.asarray, entries), len(entries), replies=replies)

    def selected(self) -> Entries:
        """Sorted by key."""
        entries = self.entries()
        touched = entries["state"] == TOUCHED
        entries = entries[touched if self.changed is None else ~touched | np.isin(entries["key"], self.changed)]
        return entries[np.argsort(entries["key"])]

    @property
    def keys(self) -> Keys:
        return np.ascontiguousarray(self.selected()["key"])

    def ready(self) -> "Work":
        """Waits until its ids are known to be distinct."""
        if not self.go_ahead:
            return self
        while (content := self.go_ahead.read()) is None:
            time.sleep(_POLL_SECONDS)
        name, lines_before = json.loads(content)
        files = [replace(file, lines_before=lines_before) for file in self.shard.files]
        index = replace(self.go_ahead, name=name)
        return replace(self, shard=replace(self.shard, files=files), entries=index.entries, go_ahead=None)


class Selection:
    """Looks a row up in one step's work."""

    def __init__(self, work: Work) -> None:
        entries = work.selected()
        self.keys = np.ascontiguousarray(entries["key"])
        self.first = int(entries["place"].min()) if len(entries) else 0
        self._retries = self.keys[entries["state"] == RETRY]
        self.replies = replies_in(work.replies)

    def is_retry(self, row_id: str) -> bool:
        return bool(len(self._retries)) and contains(self._retries, key_of(row_id))


def replies_in(shelved: Shelved | None) -> dict[str, dict[str, Outcome]]:
    """By id, and then by step."""
    return json.loads(shelved.read() or "") if shelved else {}


def selected_rows(shard: Shard, reading: ReadOptions, selections: list[Selection]) -> Iterator[tuple[str, Row]]:
    keys = selections[0].keys if len(selections) == 1 else np.unique(merged(one.keys for one in selections))
    if not (left := len(keys)):
        return
    for row_id, row in read_shard(shard, reading, min(one.first for one in selections)):
        if contains(keys, key_of(row_id)):
            yield row_id, row
            if not (left := left - 1):
                return


def read_records(work: Work, reading: ReadOptions) -> Iterator[Record]:
    make, selection = RecordMaker(reading), Selection(work := work.ready())
    for row_id, row in selected_rows(work.shard, reading, [selection]):
        record = make(row_id, with_replies(row, reading, selection.replies.get(row_id, {})))
        record.failed_before = selection.is_retry(row_id)
        yield record
