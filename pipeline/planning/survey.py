"""One pass over the input before any work: its rows, its columns, and which rows need doing."""

from dataclasses import dataclass, field
from itertools import compress, islice

import numpy as np

from pipeline.planning.ledger import Ledger
from pipeline.planning.recheck import Recheck
from pipeline.planning.sampling import Sample, check_samples
from pipeline.planning.work import Work, read_records
from pipeline.sources.listing import list_input
from pipeline.sources.options import InputOptions, ReadOptions
from pipeline.sources.reading import read_shard
from pipeline.sources.row import Row, Shard
from pipeline.store.fingerprint import fingerprint_of
from pipeline.store.id_index import Index, Keys, contains, entries, key_of, keys_of, merged, repeats
from pipeline.store.output import Output
from pipeline.terminal import say
from stages.chat.compose import Compose
from stages.chat.layouts import ends_with_assistant
from stages.chat.prompt import PromptOptions
from stages.core.errors import UsageError
from stages.core.record import Fingerprint
from stages.media.fetch import FetchOptions

_BATCH = 2048
_NO_FINGERPRINT = Fingerprint(bytes(8), b"", ())
_MAX_COLUMNS = 10_000
_MAX_NOTICES = 20
_CONTINUED = (
    "Some chats end with an assistant turn, which the model continues. "
    "If that turn is the reference answer, set input.reference_turn=answer."
)


@dataclass
class ShardSurvey:
    shard: Shard
    rows: int = 0
    skip: int = 0  # leading rows that need nothing
    todo: list[Keys] = field(default_factory=list)
    failed_before: list[Keys] = field(default_factory=list)
    touched: list[Keys] = field(default_factory=list)
    new_ids: dict[str, str] = field(default_factory=dict)  # by the former ids that their results are stored under
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    notices: dict[str, None] = field(default_factory=dict)
    chats: int = 0
    unreadable: int = 0
    first_error: str = ""
    sample: Sample = field(default_factory=Sample)

    def note(self, row: Row, options: InputOptions) -> None:
        if not self.columns.keys() >= row.columns.keys() and len(self.columns) < _MAX_COLUMNS:
            self.columns.update(dict.fromkeys(row.columns))
        if chat := options.chat_column(row.columns):
            self.chats += 1
            if not options.reference_turn and ends_with_assistant(row.columns[chat]):
                self.notices[_CONTINUED] = None
        if row.notices and len(self.notices) < _MAX_NOTICES:
            self.notices.update(dict.fromkeys(row.notices))
        if row.error:
            self.unreadable += 1
            self.first_error = self.first_error or row.error.message


@dataclass(frozen=True)
class Survey:
    shards: list[ShardSurvey]
    work: list[Work]
    notices: list[str]
    recheck: Recheck

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def todo(self) -> int:
        return sum(len(part.keys) for part in self.work)

    @property
    def new_ids(self) -> dict[str, str]:
        return {former: row_id for shard in self.shards for former, row_id in shard.new_ids.items()}

    @property
    def chats(self) -> int:
        return sum(shard.chats for shard in self.shards)


def survey_input(reading: ReadOptions, fetch: FetchOptions, output: Output, ledger: Ledger | None = None) -> Survey:
    """Without a ledger, every row needs doing."""
    ledger = ledger or Ledger(output, fresh=True)
    listing = list_input(reading.input, output.holds)
    shards, left = [], reading.input.limit
    for shard in listing.shards:
        shards.append(_survey_shard(shard, reading, ledger, left))
        if left is not None and not (left := left - shards[-1].rows):
            break
    notices = list(dict.fromkeys(notice for shard in shards for notice in shard.notices | shard.sample.notices))[
        :_MAX_NOTICES
    ]
    survey = Survey(shards, [], listing.notices + notices, Recheck(output, fetch, reading.generation.rank))
    if listing.described_images > survey.rows and not reading.input.limit:
        survey.notices.append(
            f"The metadata has {survey.rows:,} row(s) for {listing.described_images:,} images. Those that it leaves "
            "out are not rows; input.format=images takes every image, and no metadata."
        )
    _check_columns(survey, reading)
    check_samples([shard.sample for shard in shards])
    _check_ids(survey, reading, ledger)
    touched = [Work(found.shard, merged(found.touched), skip=found.skip) for found in shards]
    if (count := sum(len(part.keys) for part in touched)) >= _BATCH:
        say(f"{count:,} row(s) or their image files were touched. Comparing them with their results.")
    survey.recheck.judge(record for part in touched if len(part.keys) for record in read_records(part, reading))
    changed = Index([entries(survey.recheck.changed)])
    for found, part in zip(shards, touched, strict=True):
        if len(keys := merged([*found.todo, part.keys[changed.find(part.keys)[0]]])):
            survey.work.append(Work(found.shard, keys, merged(found.failed_before), found.skip))
        found.todo, found.failed_before, found.touched = [], [], []
    return survey


def _survey_shard(shard: Shard, reading: ReadOptions, ledger: Ledger, limit: int | None) -> ShardSurvey:
    found, rows, compare = ShardSurvey(shard), islice(read_shard(shard, reading), limit), not ledger.empty
    compose = Compose(reading.input, reading.prompt)
    while True:
        ids, fingerprints, renamed = [], [], {}
        for row_id, row in islice(rows, _BATCH):
            found.note(row, reading.input)
            found.sample.note(row, reading, compose)
            ids.append(row_id)
            fingerprints.append(fingerprint_of(row, reading.input) if compare else _NO_FINGERPRINT)
            if row.former_id:
                renamed[row.former_id] = row_id
        if not ids:
            return found
        classified = ledger.classify(keys := keys_of(ids), fingerprints)
        found.todo.append(keys[classified.todo])
        found.failed_before.append(keys[classified.todo & classified.failed_before])
        found.touched.append(keys[classified.touched])
        stored = ledger.has_results(keys_of(renamed)) & ~ledger.has_results(keys_of(renamed.values()))
        found.new_ids.update(compress(renamed.items(), stored))
        if found.skip == found.rows and not classified.todo.any() and not classified.touched.any():
            found.skip += len(ids)
        found.rows += len(ids)


def _check_columns(survey: Survey, reading: ReadOptions) -> None:
    readable = survey.rows - sum(shard.unreadable for shard in survey.shards)
    if not readable:
        cause = next((shard.first_error for shard in survey.shards if shard.first_error), None)
        raise UsageError(f"no row of the input can be read: {cause}" if cause else "the input has no rows")
    columns = list(dict.fromkeys(name for shard in survey.shards for name in shard.columns))
    there = f"its columns are: {', '.join(name[:60] for name in columns[:30]) or 'none'}"
    if survey.rows == 1 and survey.shards[0].shard.format == "json":
        there += " (the file is one JSON object, so one row; the rows must be an array, or one on each line)"
    if survey.shards[0].shard.format in ("csv", "tsv") and not {"id", "image", "question"} & set(columns):
        there += " (if a title stands above the header, set input.skip_lines)"
    options, prompt = reading.input, reading.prompt
    named = [("id", options.id), ("messages", options.messages), *(("images", n) for n in options.image_columns([]))]
    for key, name in [*named, *(("videos", name) for name in options.video_columns([]))]:
        if name and name not in columns:
            raise UsageError(f"input.{key} names the column {name}, which the input lacks; {there}")
    kept = {*columns, options.reference_turn} - {options.id_column, *options.media_columns(columns)} | {"id"}
    for name, key in reading.kept_columns.items():
        if name not in kept:
            raise UsageError(
                f"{key} names the column {name}, which the input lacks, or uses for ids or images; {there}"
            )
    chats = survey.chats
    if chats == readable:
        if prompt.sources() != PromptOptions().sources():
            survey.notices.append("Every row has its own chat, so the config's prompt is not used.")
        return
    if missing := sorted(prompt.columns() - {"row", *columns}):
        if prompt.sources() != PromptOptions().sources() and (
            missing != ["question"] or "user" in prompt.model_fields_set
        ):
            raise UsageError(f"the prompt names the column {missing[0]}, which no row has; {there}")
        if not chats:
            raise UsageError(f"prompt.user is required, since the input has no chat and no question column; {there}")
    if not chats and not options.media_columns(columns) and options.images is None:
        if not prompt.columns():
            raise UsageError(f"input.images is required, since no column is called image or images; {there}")
        survey.notices.append(
            f"The input has no image column, so the model sees text alone. Set input.images; {there}."
        )


def _check_ids(survey: Survey, reading: ReadOptions, ledger: Ledger) -> None:
    twice = np.union1d(repeats(merged(keys for found in survey.shards for keys in found.todo)), ledger.seen_twice())
    if not len(twice):
        return
    places = (
        (row_id, row.place)
        for found in survey.shards
        for row_id, row in read_shard(found.shard, reading)
        if contains(twice[:1], key_of(row_id))
    )
    (row_id, first), (_, second) = islice(places, 2)
    raise UsageError(
        f"the id {row_id!r} appears twice, at {first} and {second} ({len(twice):,} id(s) repeat); "
        "name a column of distinct values as input.id, or set input.id='' to use each row's place"
    )
