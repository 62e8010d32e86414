"""A pass over the input: its rows, its columns, and which rows need doing.

A large job on an empty folder starts after its first shards. The rest are surveyed meanwhile, in growing waves, and
each wave gets its go-ahead once its ids are known to be distinct from all before them.
"""

import json
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions

import numpy as np

from pipeline.planning.input_checks import check_columns, refuse_repeated_id
from pipeline.planning.input_index import MAX_NOTICES, Assignment, Surveyed, lines_of_span, survey_shard
from pipeline.planning.ledger import Ledger
from pipeline.planning.planner import Planner
from pipeline.planning.recheck import Recheck
from pipeline.planning.work import Work, read_records
from pipeline.sources.options import ReadOptions
from pipeline.sources.row import Shard
from pipeline.sources.table import FORMATS
from pipeline.store.id_index import Index, entries
from pipeline.store.output import Output
from pipeline.store.shelf import Shelved
from pipeline.store.versions import stored_format
from pipeline.terminal import say
from stages.core.errors import UsageError
from stages.media.fetch import FetchOptions

FIRST_WAVE_ROWS = 50_000
_GROWTH = 8
_MANY_TOUCHED = 2048
_SHARDS_AT_ONCE = 16  # under `input.limit`
_INDEX_VERSION = [2, *(found.version for found in distributions(name="panscan"))][:2]


class Survey:
    def __init__(
        self,
        planner: Planner,
        reading: ReadOptions,
        fetch: FetchOptions,
        output: Output,
        ledger: Ledger,
        replies: list[Shelved] | None = None,
    ) -> None:
        """`replies` has, for each shard, those of the steps that it reads."""
        self._planner = planner
        self._reading = reading
        self._output = output
        self._ledger = ledger
        self._replies = replies
        self._lines_before = 0  # the next shard, in its file
        self._background: threading.Thread | None = None
        self._error: BaseException | None = None
        self.surveyed: list[Surveyed] = []
        self.by_shard: dict[int, Work] = {}
        self.notices: list[str] = []
        self.recheck = Recheck(output, fetch, (reading.step_generation or reading.generation).rank)
        self.rows = self.chats = self.todo = 0

    @property
    def work(self) -> list[Work]:
        return list(self.by_shard.values())

    @property
    def changed(self) -> int:
        """Rows that have results, and are done again."""
        return len(self.recheck.changed) + self._ledger.counts["stale"]

    @property
    def is_complete(self) -> bool:
        """Raises what a later wave has found."""
        running = bool(self._background and self._background.is_alive())
        if self._error:
            raise self._error
        return not running

    def join(self) -> None:
        if self._background:
            self._background.join()
        if self._error:
            raise self._error

    def run(self, in_waves: bool = False, rename: Callable[[dict[str, str]], None] = lambda _: None) -> "Survey":
        """`rename` is told of the ids that an earlier release gave otherwise."""
        shards = self._planner.shards[: len(self._replies) if self._replies else None]
        in_waves = in_waves and bool(self._planner.tasks) and not self._reading.input.limit
        while in_waves and self.rows < FIRST_WAVE_ROWS and len(self.surveyed) < len(shards):
            self._survey(min(len(shards), _GROWTH * len(self.surveyed) or 1))
        if not in_waves or not self._seems_right():
            self._survey(len(shards))
        self._check_columns()
        rename({former: new for one in self.surveyed for former, new in one.findings.new_ids.items()})
        self._find_work(self._decide())
        if in_waves and len(self.surveyed) < len(shards):
            for number in range(len(self.surveyed), len(shards)):
                go_ahead = self._planner.scratch(self._output)
                self.by_shard[number] = Work(shards[number], go_ahead.entries, 1, go_ahead=go_ahead)
            self._background = threading.Thread(target=self._later_waves, name="survey", daemon=True)
            self._background.start()
        return self

    def _seems_right(self) -> bool:
        """If not, the column that seems to be missing may yet come."""
        try:
            check_columns(self.surveyed, self._reading)
        except UsageError:
            return False
        return True

    def _later_waves(self) -> None:
        try:
            while (start := len(self.surveyed)) < len(self._planner.shards):
                self._survey(min(len(self._planner.shards), _GROWTH * start))
                self._decide()
                self.todo = self.rows
                self._add_notices([])
                for number, one in enumerate(self.surveyed[start:], start):
                    go_ahead = self.by_shard[number].go_ahead
                    assert go_ahead
                    go_ahead.written(json.dumps([one.index.name, one.shard.files[0].lines_before]).encode())
        except BaseException as error:
            self._error = error

    def _survey(self, end: int) -> None:
        """Up to this shard, or to `input.limit`."""
        planner, limit = self._planner, self._reading.input.limit
        step = end if planner.is_large and not limit else _SHARDS_AT_ONCE if planner.tasks else 1
        has_rows = not self._ledger.empty
        former_ids = has_rows and (not planner.is_large or stored_format(self._output).version == 1)
        task = partial(
            survey_shard, reading=self._reading, fingerprints=has_rows or planner.is_large, former_ids=former_ids
        )
        while (start := len(self.surveyed)) < end and self.rows != limit:
            shards = self._with_line_numbers(planner.shards[start : min(end, start + step)])
            given = [self._assignment(shard, number, former_ids) for number, shard in enumerate(shards, start)]
            for number, one in enumerate(planner.map(task, given), start):
                if limit and self.rows + one.findings.rows > limit:
                    (one,) = planner.map(task, [self._assignment(one.shard, number, former_ids)])
                self.surveyed.append(one)
                self.rows, self.chats = self.rows + one.findings.rows, self.chats + one.findings.chats
                if self.rows == limit:
                    break

    def _assignment(self, shard: Shard, number: int, former_ids: bool) -> Assignment:
        planner, reading, limit = self._planner, self._reading, self._reading.input.limit
        left, most = limit and limit - self.rows, planner.rows_left_here and planner.rows_left_here - self.rows
        replies = self._replies[number] if self._replies else None
        is_stamped = FORMATS[shard.format].files_per_shard > 1 or shard.files[0].stamp
        if not planner.is_large or replies or reading.transform or not is_stamped:
            return Assignment(shard, planner.scratch(self._output), replies, left, most)
        options = reading.input.model_copy(update={"path": "", "trust_images": False, "limit": left})
        folder = reading.folder if options.image_root or reading.prompt.examples else ""
        made_from = _INDEX_VERSION, shard, replace(reading, input=options, settings="", folder=folder), former_ids
        return Assignment(shard, planner.cached(self._output, "input", *made_from), None, left)

    def _with_line_numbers(self, shards: list[Shard]) -> list[Shard]:
        """A row's default id is its line, so each span of lines must know how many come before it."""
        spans = [shard for shard in shards if shard.files[0].span and shard.format != "parquet"]
        places = [(shard, self._planner.cached(self._output, "lines", shard)) for shard in spans]
        counts, numbered = iter(self._planner.map(lines_of_span, places)), []
        for shard in shards:
            if (span := shard.files[0].span) and shard.format != "parquet":
                before = self._lines_before if span[0] else 0
                shard = replace(shard, files=[replace(shard.files[0], lines_before=before)])
                self._lines_before = before + next(counts)
            numbered.append(shard)
        return numbered

    def _check_columns(self) -> None:
        listing, own = self._planner.listing, check_columns(self.surveyed, self._reading)
        if listing.described_images > self.rows and not (self._reading.input.limit or self._reading.input.shard):
            own.append(
                f"The metadata has {self.rows:,} row(s) for {listing.described_images:,} images. Those that it leaves "
                "out are not rows; input.format=images takes every image, and no metadata."
            )
        self.notices += listing.notices
        self._add_notices(own)

    def _add_notices(self, own: list[str]) -> None:
        found = (notice for one in self.surveyed for notice in one.findings.notices | one.findings.sample.notices)
        self.notices += [one for one in [*list(dict.fromkeys(found))[:MAX_NOTICES], *own] if one not in self.notices]

    def _decide(self) -> list[tuple[Work, int]]:
        decided = self._ledger.decide(self.surveyed)
        if len(self._ledger.repeated):
            refuse_repeated_id(self.surveyed, self._reading, self._ledger.repeated, self._ledger.counts["repeated"])
        return decided

    def _find_work(self, decided: list[tuple[Work, int]]) -> None:
        touched = {number: replace(work, changed=None) for number, (work, count) in enumerate(decided) if count}
        if (count := sum(count for _, count in decided)) >= _MANY_TOUCHED:
            say(f"{count:,} row(s) or their image files were touched. Comparing them with their results.")
        self.recheck.judge(record for work in touched.values() for record in read_records(work, self._reading))
        changed = Index([entries(self.recheck.changed)])
        for number, (work, _) in enumerate(decided):
            if number in touched and len(changed):
                keys = touched[number].keys
                own = np.ascontiguousarray(keys[changed.find(keys)[0]])
                work = replace(work, changed=own, rows=work.rows + len(own))
            if work.rows:
                self.by_shard[number] = work
                self.todo += work.rows
