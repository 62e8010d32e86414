"""A run's counts as Ray metrics, which the cluster's Prometheus scrapes with a `ray_` before each name."""

import time
from collections import Counter

from ray.util import metrics

from pipeline.execute.progress.counts import RowCounts
from pipeline.execute.ray.actors.heartbeats import Beat, Process

_EVERY_SECONDS = 2
_COUNTERS = {
    "rows": ("outcome", "Rows that have ended"),
    "tokens": ("kind", "Tokens of the rows that have ended"),
    "errors": ("cause", "Rows that have failed"),
    "engine_seconds": ("state", "Time in which engines had work, and had none"),
}
_GAUGES = {
    "queued_rows": ("stage", "Rows that each stage's actors hold, and those that have not reached any"),
    "actors": ("stage", "Actors that hold rows"),
}


class Exporter:
    def __init__(self, output: str) -> None:
        self._output = output
        self._counters = {
            n: metrics.Counter(f"panscan_{n}", text, ("output", tag)) for n, (tag, text) in _COUNTERS.items()
        }
        self._gauges = {n: metrics.Gauge(f"panscan_{n}", text, ("output", tag)) for n, (tag, text) in _GAUGES.items()}
        self._sent: dict[tuple[str, str], float] = {}
        self._due = 0.0

    def update(self, tally: RowCounts, todo: int, beats: dict[Process, Beat]) -> None:
        if time.monotonic() < self._due and tally.ended < todo:
            return
        self._due, counts, seconds = time.monotonic() + _EVERY_SECONDS, tally.metrics.counts, tally.metrics.seconds
        totals: dict[str, dict[str, float]] = {
            "rows": {"done": tally.done, "failed": tally.failed, "skipped": tally.filtered},
            "tokens": {kind: counts.get(f"{kind}_tokens", 0) for kind in ("prompt", "completion")},
            "errors": dict(tally.causes),
            "engine_seconds": {"busy": seconds.get("generate", 0), "idle": seconds.get("engine_idle", 0)},
        }
        for name, values in totals.items():
            for label, total in values.items():
                if (more := total - self._sent.get((name, label), 0)) > 0:
                    self._counters[name].inc(more, {"output": self._output, _COUNTERS[name][0]: label})
                    self._sent[name, label] = total
        rows, actors = Counter[str](), Counter[str]()
        for process, beat in beats.items():
            rows[process.stage] += beat.status.rows
            actors[process.stage] += beat.status.rows > 0
        rows["waiting"] = max(0, todo - tally.ended - rows.total())
        for name, held in (("queued_rows", rows), ("actors", actors)):
            for stage, value in held.items():
                self._gauges[name].set(value, {"output": self._output, "stage": stage})
