"""What a scan notes of a shard's rows, for the checks that come before any model is loaded."""

from dataclasses import dataclass, field

from pipeline.inputs.row import Row
from pipeline.plan.records import RecordMaker
from stages.chat.compose import PLAIN
from stages.chat.filters import filter_by_columns
from stages.chat.layouts import ends_with_assistant
from stages.chat.unused_media import UNUSED, media_by_column
from stages.core.errors import RowError
from stages.core.record import Record
from stages.io.address import is_web, redact

MAX_NOTICES = 20
_MAX_COLUMNS = 10_000
_SAMPLED_ROWS = 64
_CONTINUED = (
    "Some chats end with an assistant turn, which the model continues. "
    "If that turn is the reference answer, set input.reference_turn=answer."
)


@dataclass
class Statistics:
    rows: int = 0
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set, as is the next
    notices: dict[str, None] = field(default_factory=dict)
    chats: int = 0
    unreadable: int = 0
    first_error: str = ""
    has_local_images: bool = False  # which can change while the shard does not
    sampled: int = 0  # its first rows, which are composed too
    refused: list[str] = field(default_factory=list)  # why, for each of those that would fail for its media
    has_urls: bool = False

    def note(self, row: Row, make: RecordMaker) -> None:
        options, self.rows = make.reading.input, self.rows + 1
        if not self.columns.keys() >= row.columns.keys() and len(self.columns) < _MAX_COLUMNS:
            self.columns.update(dict.fromkeys(row.columns))
        if chat := options.chat_column(row.columns):
            self.chats += 1
            if not options.reference_turn and ends_with_assistant(row.columns[chat]):
                self.notices[_CONTINUED] = None
        if row.notices and len(self.notices) < MAX_NOTICES:
            self.notices.update(dict.fromkeys(map(redact, row.notices)))
        if row.error:
            self.unreadable += 1
            self.first_error = self.first_error or redact(row.error.message)
        elif self.sampled < _SAMPLED_ROWS and not row.is_file:
            self.sampled += 1
            self._note_what_the_model_misses(row, make)

    def _note_what_the_model_misses(self, row: Row, make: RecordMaker) -> None:
        options, record = make.reading.input, Record(row.place)
        try:
            if source := make.reading.filter:
                filter_by_columns(source, row.columns)
            make.compose(record, row.columns, make.root_of(row))
        except RowError as error:
            self.refused += [redact(f"{row.place}: {error}")] if error.kind == UNUSED else []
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
