"""One task's pass over one shard: an entry for each row, and what the checks need to know of them."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from pydantic import TypeAdapter, ValidationError

from pipeline.planning.planner import TooLargeError
from pipeline.planning.records import RecordMaker
from pipeline.planning.replies import with_replies
from pipeline.planning.sampling import Sample
from pipeline.planning.work import TODO, replies_in
from pipeline.sources.options import InputOptions, ReadOptions
from pipeline.sources.readers.text import count_lines
from pipeline.sources.reading import read_shard
from pipeline.sources.row import Row, Shard
from pipeline.store.id_index import key_of
from pipeline.store.shelf import ENTRY, Shelved
from stages.chat.layouts import ends_with_assistant

MAX_NOTICES = 20
_MAX_COLUMNS = 10_000
_CONTINUED = (
    "Some chats end with an assistant turn, which the model continues. "
    "If that turn is the reference answer, set input.reference_turn=answer."
)


@dataclass
class Findings:
    rows: int = 0
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    notices: dict[str, None] = field(default_factory=dict)
    chats: int = 0
    unreadable: int = 0
    first_error: str = ""
    sample: Sample = field(default_factory=Sample)
    has_local_images: bool = False  # which can change while the shard does not
    new_ids: dict[str, str] = field(default_factory=dict)  # by the ids that panscan 0.1 gave them

    def note(self, row: Row, options: InputOptions) -> None:
        self.rows += 1
        if not self.columns.keys() >= row.columns.keys() and len(self.columns) < _MAX_COLUMNS:
            self.columns.update(dict.fromkeys(row.columns))
        if chat := options.chat_column(row.columns):
            self.chats += 1
            if not options.reference_turn and ends_with_assistant(row.columns[chat]):
                self.notices[_CONTINUED] = None
        if row.notices and len(self.notices) < MAX_NOTICES:
            self.notices.update(dict.fromkeys(row.notices))
        if row.error:
            self.unreadable += 1
            self.first_error = self.first_error or row.error.message


_FINDINGS = TypeAdapter(Findings)


@dataclass(frozen=True)
class Surveyed:
    shard: Shard
    findings: Findings
    index: Shelved
    replies: Shelved | None


@dataclass(frozen=True)
class Assignment:
    shard: Shard
    index: Shelved  # where its entries go
    replies: Shelved | None = None
    limit: int | None = None
    most_rows: int | None = None  # beyond which the job is a large one


def survey_shard(given: Assignment, reading: ReadOptions, fingerprints: bool, former_ids: bool) -> Surveyed:
    summary = replace(given.index, name=f"{given.index.name}.json")
    with suppress(ValidationError):  # there is none, or it is damaged
        known = _FINDINGS.validate_json(summary.read() or b"")
        if given.index.holds_index_of(known.rows) and (reading.input.trust_images or not known.has_local_images):
            return Surveyed(given.shard, known, given.index, given.replies)
    found, make, replies = Findings(), RecordMaker(reading), replies_in(given.replies)
    keys, quick = bytearray(), bytearray()
    for row_id, row in islice(read_shard(given.shard, reading), given.limit):
        found.note(row, reading.input)
        if given.most_rows is not None and found.rows > given.most_rows:
            raise TooLargeError
        found.sample.note(row := with_replies(row, reading, replies.get(row_id, {})), make)
        keys += key_of(row_id)
        if fingerprints:
            quick += (fingerprint := make.fingerprint(row)).quick
            found.has_local_images |= any("://" not in address for address in fingerprint.files)
        if former_ids and row.former_id:
            found.new_ids[row.former_id] = row_id
    entries = np.zeros(found.rows, ENTRY)
    entries["key"], entries["place"], entries["state"] = np.frombuffer(keys, "S16"), np.arange(found.rows), TODO
    entries["quick"] = np.frombuffer(quick, "<u8") if fingerprints else 0
    index = given.index.with_index(entries)
    with suppress(ValueError):  # a name that is no Unicode: the next run reads the shard again
        summary.written(_FINDINGS.dump_json(found))
    return Surveyed(given.shard, found, index, given.replies)


def lines_of_span(given: tuple[Shard, Shelved]) -> int:
    shard, place = given
    if not (known := place.read() or b"").isdigit():
        place.written(known := b"%d" % count_lines(shard.files[0]))
    return int(known)
