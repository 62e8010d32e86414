"""The changes that one run makes to what its folder held, in an order that is safe to kill at any point."""

from collections.abc import Callable

from pipeline.planning.plan import Plan
from pipeline.planning.resume import has_results
from pipeline.store import compaction, ownership, rewriting, schema
from pipeline.store.journal import Replacement
from pipeline.store.output import Output
from pipeline.store.replacement import Replacer


class Transaction:
    def __init__(self, output: Output, run_id: str, plan: Plan, announce: Callable[[], None]) -> None:
        """`announce` saves the run's manifest, as running."""
        self._output = output
        self._run_id = run_id
        self._plan = plan
        ledger = self._ledger = plan.ledger
        recheck = self._recheck = plan.survey.recheck
        self.changes_rows = bool(plan.survey.work or recheck.new_inputs or ledger.counts["dropped"])
        self._announce = announce
        self._overwrites = ledger.fresh and has_results(output)
        self._replacer: Replacer | None = None
        self.begun = False
        all_parts = ledger.fresh or ledger.counts["stale"]
        rewritten = output.parts("data") if all_parts else [*recheck.changed_parts, *recheck.stale_parts]
        ownership.check_changeable(output, [*rewritten, *output.parts("errors")])

    @property
    def owns_folder(self) -> bool:
        """Under `--overwrite`, the folder is the earlier run's until this one has committed a result."""
        return bool(self._replacer and self._replacer.overwrote) if self._overwrites else self.begun

    @property
    def replaced(self) -> int:
        return self._replacer.moved if self._replacer else 0

    def refresh(self) -> None:
        """Brings the results that stay up to date, which needs no model."""
        if self._recheck.stale_parts:
            self.begin()
            self._recheck.refresh()

    def begin(self) -> None:
        """Must come before the first commit. Until then, a model that cannot be loaded leaves the folder as it was."""
        if self.begun:
            return
        rewriting.tidy(self._output)
        if self._ledger.fresh and not self._overwrites:  # errors under other settings must not pass for these
            self._ledger.drop_errors()
        self.begun = True
        self._announce()  # before scores go, so that whoever is saving them can tell
        if not self._overwrites:
            if self.changes_rows:
                ownership.remove_derived(self._output)
            self._ledger.drop_errors()
        if self._overwrites or self._plan.survey.changed:
            (note := Replacement(run_id=self._run_id, overwrite=self._overwrites)).save(self._output)
            self._replacer = Replacer(self._output, note)

    def poll(self, commits: int) -> None:
        if self._replacer:
            self._replacer.poll(commits)

    def finish(self, compact: bool) -> None:
        """Comes after the last commit."""
        self.begin()
        if self._replacer:
            self._replacer.finish()
        rewriting.tidy(self._output)
        if self._plan.reading.filter and self.owns_folder and not self._output.parts("skipped"):
            self._output.clear("skipped", schema.SKIPPED)
        if compact and self.owns_folder:
            compaction.compact(self._output, self._run_id, self._plan.planner.tasks)

    def abandon(self) -> None:
        """Leaves each id once, for any reader, after an interruption or a failure."""
        if self._replacer and Replacement.load(self._output):
            self._replacer.finish(final=False)
        if self.begun:
            compaction.finish_merge(self._output, final=not self._plan.planner.tasks)
            rewriting.tidy(self._output)
