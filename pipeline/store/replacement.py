"""The only code by which a result leaves `data/`: after its successor is committed, and as the journal says."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import pyarrow as pa

from pipeline.errors import RunFailedError
from pipeline.store import compaction, rewriting, schema
from pipeline.store.id_index import Index, entries, keys_of
from pipeline.store.journal import Replacement
from pipeline.store.manifest import MANIFEST, record_of
from pipeline.store.output import LAST_SCORING, Output, run_of
from pipeline.store.ownership import remove_derived
from pipeline.store.versions import stored_format
from stages.core.errors import first_line
from stages.io.address import redact

_REST = 20  # the pause between passes, as a multiple of the last one's duration


def recover(output: Output) -> int:
    """Completes what an earlier run left half done. Returns how many results that moved to `replaced/`."""
    try:
        compaction.finish_merge(output)
        if not (note := Replacement.load(output)):
            return 0
        (replacer := Replacer(output, note)).finish()
    except OSError as error:
        raise RunFailedError(f"cannot complete the last run's changes: {redact(first_line(error))}") from None
    return replacer.moved


def keys_in(output: Output, parts: list[str]) -> Index:
    return Index(entries(keys_of(batch["id"].to_pylist())) for part in parts for batch in output.batches(part, ["id"]))


class Replacer:
    def __init__(self, output: Output, note: Replacement) -> None:
        self._output = output
        self._note = note
        self.moved = 0
        self.overwrote = False
        self._settled: set[str] = set()  # new parts, whose ids have left the old ones
        self._thread = ThreadPoolExecutor(1, "replace")
        self._pass: Future[None] | None = None
        self._commits = 0
        self._next = 0.0

    def poll(self, commits: int) -> None:
        """Follows a job's commits in the background. A pass may rewrite every part, so long ones are rare."""
        if self._pass and self._pass.done():
            ended, self._pass = self._pass, None
            ended.result()
        if not self._pass and commits > self._commits and time.monotonic() >= self._next:
            self._commits, self._pass = commits, self._thread.submit(self.settle)

    def finish(self, final: bool = True) -> None:
        """Unless `final`, a writer may yet commit a part, so the note stays for the next run."""
        self._thread.shutdown()
        self.settle()
        if self._note.overwrite and not self.overwrote:
            self._discard(own=True)
        if final:
            self._output.remove(Replacement.NAME)

    def settle(self) -> None:
        start = time.monotonic()
        if not self._note.overwrite:
            self._move_superseded()
        elif not self.overwrote and self._note.split(self._output.parts("data"))[1]:
            self._discard_earlier_runs()
        self._next = time.monotonic() + _REST * (time.monotonic() - start)

    def _move_superseded(self) -> None:
        output = self._output
        old, new = self._note.split([part for folder in schema.OUTCOMES for part in output.parts(folder)])
        if not (new := [part for part in new if part not in self._settled]):
            return
        successors, columns = keys_in(output, new), stored_format(output).columns

        def select(superseded: bool, batch: pa.RecordBatch) -> pa.RecordBatch:
            return batch.filter(successors.find(keys_of(batch["id"].to_pylist()))[0] == superseded)

        for part in (part for part in old if part.startswith("data/")):
            rows = leaving = 0
            for batch in output.batches(part, ["id"]):
                rows, leaving = rows + len(batch), leaving + len(select(True, batch))
            if not leaving:
                continue
            # A part only shrinks, so its row count makes the name unique, and a retry overwrites the first attempt.
            target = f"replaced/{part.removeprefix('data/').removesuffix('.parquet')}-{rows}.parquet"
            rewriting.write_batches(output, target, map(partial(select, True), output.batches(part)))
            if leaving == rows:
                output.remove_parts("data", [part], columns)
            else:
                rewriting.write_batches(output, part, map(partial(select, False), output.batches(part)))
            self.moved += leaving
        self._settled.update(new)

    def _discard(self, own: bool) -> None:
        """This run's parts, or those of earlier ones."""
        for folder, columns in schema.OUTCOMES.items():
            if parts := list(filter(run_of, self._note.split(self._output.parts(folder))[own])):
                self._output.remove_parts(folder, parts, columns)

    def _discard_earlier_runs(self) -> None:
        output = self._output
        self._discard(own=False)
        for name in (*output.parts("replaced"), LAST_SCORING):
            output.remove(name)
        if record := output.read(record_of(self._note.run_id)):
            output.write(MANIFEST, record)
        remove_derived(output)
        self.overwrote = True
