"""One bar on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as Bar

from pipeline.execution.ray.sink import Tally
from pipeline.planning.resources import ResourcePlan
from pipeline.terminal import printable, progress_stream, say

_LINE_SECONDS = 10


class Progress:
    def __init__(self, todo: int, skipped: int, tally: Tally) -> None:
        self._todo = todo
        self._skipped = skipped
        self._tally = tally
        self._bar = Bar(
            SpinnerColumn(),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=Console(file=progress_stream(), soft_wrap=True),
            redirect_stdout=False,
            redirect_stderr=False,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("starting Ray", total=todo)
        self._on_terminal = progress_stream().isatty()
        self._start = self._last_line = time.monotonic()
        self._notices_shown = 0
        self.has_gpus: Callable[[], bool] = lambda: True

    def __enter__(self) -> "Progress":
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bar.stop()

    def waiting(self, text: str) -> None:
        if self._on_terminal:
            self._bar.update(self._task, description=text)
        elif self._last_line == self._start or time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            say(text[0].upper() + text[1:])

    def begin(self, model: str, server: str | None, plan: ResourcePlan, log: Path) -> None:
        pool = plan.engine
        size = f"{pool.actors} to {pool.most}" if pool.most > pool.actors else pool.actors
        engines = f"{size} GPU actor(s)" if plan.gpus_per_engine else server or "the CPU"
        earlier = f" ({self._skipped:,} done before)" if self._skipped else ""
        self._say(f"{self._todo:,} row(s) to do{earlier}, with {model} on {engines}. Ray's log: {log}")
        if plan.engines_waiting:
            self._say(
                f"Note: {plan.engines_waiting} engine(s) are waiting for GPUs, and join when the cluster has them."
            )
        self._start = self._last_line = time.monotonic()
        self.update()

    def update(self) -> None:
        notices = self._tally.readings.notices
        for notice in notices[self._notices_shown :]:
            self._say(f"Note: {notice}")
        self._notices_shown = len(notices)
        if self._on_terminal:
            self._bar.update(self._task, completed=self._tally.done + self._tally.failed, description=self._line())
        elif time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            say(self._line())

    def _say(self, text: str) -> None:
        if self._on_terminal:  # above the bar
            self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False)
        else:
            say(text)

    def _line(self) -> str:
        ended, elapsed = self._tally.done + self._tally.failed, time.monotonic() - self._start
        counts = f"{ended:,}/{self._todo:,} rows, {self._tally.failed:,} failed"
        if not self.has_gpus():
            return f"{counts}, waiting for GPUs"
        if not ended:
            return f"{counts}, {elapsed:.0f} s into start-up and the first rows"
        left = timedelta(seconds=round((self._todo - ended) * elapsed / ended))
        return f"{counts}, {ended / elapsed:,.2f} rows/s, {left} left"
