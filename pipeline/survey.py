"""One pass over the input before any work: how many rows, under which ids, with which columns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from pipeline.config import Config
from pipeline.keys import Keys, keys_of, merged, repeats
from pipeline.output import Output
from pipeline.sources.listing import list_input
from pipeline.sources.reading import read_shard
from pipeline.sources.row import Shard
from stages.chat import ends_with_assistant
from stages.errors import UsageError
from stages.prompt import PromptOptions

_MAX_COLUMNS = 10_000
_MAX_NOTICES = 20
_CONTINUED = (
    "Some chats end with an assistant turn, which the model continues. "
    "If that turn is the reference answer, set input.reference_turn=answer."
)


@dataclass
class ShardSurvey:
    shard: Shard
    keys: Keys = field(default_factory=lambda: keys_of([]))
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    notices: dict[str, None] = field(default_factory=dict)
    chats: int = 0
    unreadable: int = 0
    first_error: str = ""


@dataclass(frozen=True)
class Survey:
    shards: list[ShardSurvey]
    notices: list[str]

    @property
    def rows(self) -> int:
        return sum(len(shard.keys) for shard in self.shards)

    @property
    def chats(self) -> int:
        return sum(shard.chats for shard in self.shards)


def survey_input(config: Config) -> Survey:
    listing = list_input(config.input, Output(config.output.path).holds)
    shards, left = [], config.input.limit
    for shard in listing.shards:
        shards.append(_survey_shard(shard, config, left))
        if left is not None and not (left := left - len(shards[-1].keys)):
            break
    notices = list(dict.fromkeys(notice for shard in shards for notice in shard.notices))[:_MAX_NOTICES]
    survey = Survey(shards, listing.notices + notices)
    if listing.described_images > survey.rows and not config.input.limit:
        survey.notices.append(
            f"The metadata has {survey.rows:,} row(s) for {listing.described_images:,} images. Those that it leaves "
            "out are not rows; input.format=images takes every image, and no metadata."
        )
    _check_columns(survey, config)
    _check_ids(survey, config)
    return survey


def _survey_shard(shard: Shard, config: Config, limit: int | None) -> ShardSurvey:
    found = ShardSurvey(shard)

    def ids() -> Iterable[str]:
        for row_id, row in islice(read_shard(shard, config), limit):
            if len(found.columns) < _MAX_COLUMNS:
                found.columns.update(dict.fromkeys(row.columns))
            if chat := config.input.chat_column(row.columns):
                found.chats += 1
                if not config.input.reference_turn and ends_with_assistant(row.columns[chat]):
                    found.notices[_CONTINUED] = None
            if row.notices and len(found.notices) < _MAX_NOTICES:
                found.notices.update(dict.fromkeys(row.notices))
            if row.error:
                found.unreadable += 1
                found.first_error = found.first_error or row.error.message
            yield row_id

    found.keys = keys_of(ids())
    return found


def _check_columns(survey: Survey, config: Config) -> None:
    readable = survey.rows - sum(shard.unreadable for shard in survey.shards)
    if not readable:
        cause = next((shard.first_error for shard in survey.shards if shard.first_error), None)
        raise UsageError(f"no row of the input can be read: {cause}" if cause else "the input has no rows")
    columns = list(dict.fromkeys(name for shard in survey.shards for name in shard.columns))
    there = f"its columns are: {', '.join(name[:60] for name in columns[:30]) or 'none'}"
    if survey.rows == 1 and survey.shards[0].shard.format == "json":
        there += " (the file is one JSON object, so one row; the rows must be an array, or one on each line)"
    options, prompt = config.input, config.prompt
    named = [("id", options.id), ("messages", options.messages), *(("images", n) for n in options.image_columns([]))]
    for key, name in named:
        if name and name not in columns:
            raise UsageError(f"input.{key} names the column {name}, which the input lacks; {there}")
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
    if not chats and not options.image_columns(columns) and options.images is None:
        if not prompt.columns():
            raise UsageError(f"input.images is required, since no column is called image or images; {there}")
        survey.notices.append(
            f"The input has no image column, so the model sees text alone. Set input.images; {there}."
        )


def _check_ids(survey: Survey, config: Config) -> None:
    twice = repeats(merged(shard.keys for shard in survey.shards))
    if not len(twice):
        return
    places = (
        (row_id, row.place)
        for found in survey.shards
        if twice[0] in found.keys
        for key, (row_id, row) in zip(found.keys, read_shard(found.shard, config), strict=False)
        if key == twice[0]
    )
    (row_id, first), (_, second) = islice(places, 2)
    raise UsageError(
        f"the id {row_id!r} stands twice, at {first} and {second} ({len(twice):,} repeat(s) in all); "
        "name a column of distinct values as input.id, or set input.id='' to use each row's place"
    )
