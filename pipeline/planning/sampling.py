"""What the first rows of each file show of the media and the chats that the model will not get."""

from dataclasses import dataclass, field

from pipeline.planning.records import RecordMaker
from pipeline.sources.row import Row
from stages.chat.compose import PLAIN
from stages.chat.filters import filter_by_columns
from stages.chat.unused_media import UNUSED, media_by_column
from stages.core.errors import RowError, UsageError
from stages.core.record import Record
from stages.io.address import is_web

_ROWS = 64


@dataclass
class Sample:
    rows: int = 0
    refused: list[str] = field(default_factory=list)  # why, for each row that would fail for its media
    has_urls: bool = False
    notices: dict[str, None] = field(default_factory=dict)

    def note(self, row: Row, make: RecordMaker) -> None:
        if self.rows >= _ROWS or row.error or row.is_file:
            return
        self.rows += 1
        options, record = make.reading.input, Record(row.place)
        try:
            if source := make.reading.filter:
                filter_by_columns(record, source, row.columns)
            make.compose(record, row.columns, make.root_of(row))
        except RowError as error:
            self.refused += [f"{row.place}: {error}"] if error.kind == UNUSED else []
            return
        self.has_urls |= any(is_web(picture.address or "") for picture in record.media)
        system = row.columns.get("system") if record.is_chat else None
        if isinstance(system, str) and not any(system.strip() in turn.text for turn in record.messages):
            self.notices["Some chats have a system turn of their own, which comes before the system column."] = None
        if options.images is not None or make.reading.mode != PLAIN:
            return
        used = {options.chat_column(row.columns), options.id_column, *options.media_columns(row.columns)}
        own = {picture.address.rpartition("/")[2] for picture in record.media if picture.address}
        others = {
            name: cell
            for name, cell in row.columns.items()
            if name not in used and not (isinstance(cell, str) and cell.rpartition("/")[2] in own)
        }
        for name, kind in media_by_column({} if "json" in others else others).items():  # a tar's, with its source
            fix = f" If it should, name it in input.{kind}s." if kind != "audio" else ""
            self.notices[f"The column {name:.60} holds {kind} files too, which the model does not get.{fix}"] = None
        if not record.media and any("<image>" in turn.text for turn in record.messages):
            self.notices["Some rows have <image> inside a sentence and no image, so it stays text."] = None


def check_samples(samples: list[Sample]) -> None:
    refused = [cause for sample in samples for cause in sample.refused]
    if 2 * len(refused) > sum(sample.rows for sample in samples):
        raise UsageError(refused[0])
