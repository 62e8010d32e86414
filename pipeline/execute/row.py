"""A row on its way through the steps of a pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.inputs.row import Row
from pipeline.plan.records import Outcome, RecordMaker
from stages.core.errors import RowError
from stages.core.record import Fingerprint, Media, Record


@dataclass
class ActiveRow:
    id: str
    source: Row | None  # until every step has its record
    todo: Sequence[str]  # the steps that must do it
    fingerprint: Fingerprint | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # that are stored, of the steps that those read
    failed_before: Sequence[str] = ()
    records: dict[str, Record] = field(default_factory=dict)  # of the steps that have started
    fetched: dict[str, bytes] = field(default_factory=dict)  # by address, for the steps that have not

    @property
    def has_ended(self) -> bool:
        return not self.source and all(record.failure or record.reply for record in self.records.values())

    @property
    def media(self) -> list[Media]:
        return next((record.media for record in self.records.values() if record.media), [])

    @property
    def files(self) -> list[bytes]:
        """The encoded images that it holds."""
        own = (one.data for record in self.records.values() for one in record.media)
        return [*filter(None, own), *self.fetched.values()]

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        records = self.records.values()
        return sum(len(one.input) + sum(len(picture.data or b"") for picture in one.media) for one in records)

    def can_start(self, make: RecordMaker) -> bool:
        """Whether the steps that it reads have ended."""
        reads = (self.records.get(name) for name in make.reading.mode.reads if name in self.todo)
        return all(record and (record.failure or record.reply) for record in reads)

    def start(self, step: str, make: RecordMaker) -> Record:
        assert self.source
        own = {name: Outcome.of(self.records[name]) for name in make.reading.mode.reads if name in self.todo}
        record = self.records[step] = make(self.id, self.source, self.fingerprint, self.outcomes | own)
        record.failed_before = step in self.failed_before
        for picture in (one for one in record.media if one.data is None) if self.fetched else ():
            picture.data = self.fetched.get(picture.address or "")
        if len(self.records) == len(self.todo):
            self.source, self.outcomes, self.fetched = None, {}, {}
        return record

    def keep_fetched(self, record: Record) -> None:
        if self.source:
            self.fetched |= {one.address: one.data for one in record.media if one.address and one.data}

    def fail(self, stage: str, error: RowError) -> None:
        """Each of its steps that has not ended."""
        for record in (self.records.setdefault(step, Record(self.id)) for step in self.todo):
            if not (record.failure or record.reply):
                record.fail(stage, error)
        self.source = None
