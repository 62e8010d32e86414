"""Makes an input row into a record: its fingerprint, its filter, and its conversation."""

from pipeline.planning.replies import PENDING, STEP_FAILED
from pipeline.sources.options import ReadOptions
from pipeline.sources.row import Row
from pipeline.store.fingerprint import fingerprint_of
from stages.chat.compose import Compose, as_json
from stages.chat.filters import filter_by_columns
from stages.core.errors import RowError
from stages.core.record import Fingerprint, Record
from stages.io.address import resolve, scheme_of


class RecordMaker:
    def __init__(self, reading: ReadOptions) -> None:
        self.reading = reading
        self.compose = Compose(reading.input, reading.prompt, reading.mode, reading.folder)
        self._examples = [picture.address for picture in self.compose.example_images]
        self._shared = [address for address in self._examples if address and scheme_of(address) == "file"]
        self._salt = (reading.filter or "") + ("" if reading.mode.images else "\0no images")

    def fingerprint(self, row: Row) -> Fingerprint:
        waits = row.error.kind if row.error and row.error.kind in (PENDING, STEP_FAILED) else ""
        found = fingerprint_of(row, self.reading.input, self._salt + waits, self._shared)
        return found._replace(settings=self.reading.settings) if self.reading.settings else found

    def root_of(self, row: Row) -> str:
        return resolve(self.reading.input.image_root or row.file.folder, self.reading.folder)

    def __call__(self, row_id: str, row: Row) -> Record:
        reading, record = self.reading, Record(row_id, generation=row.generation, fingerprint=self.fingerprint(row))
        if defaults := reading.step_generation:
            own = () if reading.mode.own_prompt else row.own_settings
            record.generation = defaults.model_copy(update={name: getattr(row.generation, name) for name in own})
        stage = "read"
        try:
            if row.error:
                raise row.error
            if reading.filter:
                stage = "filter"
                filter_by_columns(record, reading.filter, {"id": row_id} | row.columns)
            stage = self.compose.name
            self.compose(record, row.columns, root := self.root_of(row))
            if (hosts := row.file.confined_to) is not None:
                for picture in (one for one in record.media if one.address not in self._examples):
                    picture.confined_to = (*hosts, root) if reading.input.image_root else hosts
        except RowError as error:
            if stage != self.compose.name:
                record.input = as_json(self.compose.other_columns(row.columns))
            record.fail(stage, error)
        return record
