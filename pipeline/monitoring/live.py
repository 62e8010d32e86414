"""What a running job says of itself in its lock file, for `panscan status`."""

import time
from collections import deque
from typing import Any

from pipeline.monitoring.tally import Tally
from pipeline.planning.plan import Plan

_WINDOW_SECONDS = 300
_CAUSES = 5


class Live:
    def __init__(self, plan: Plan, tally: Tally) -> None:
        self._plan = plan
        self._tally = tally
        self._recent: deque[tuple[float, int]] = deque()  # times, each with the rows that had ended

    def now(self, phase: str) -> dict[str, Any]:
        plan, tally, now = self._plan, self._tally, time.monotonic()
        if tally.ended:
            self._recent.append((now, tally.ended))
        while self._recent and self._recent[0][0] < now - _WINDOW_SECONDS:
            self._recent.popleft()
        since, before = self._recent[0] if self._recent else (now, 0)
        return {
            "phase": phase,
            "rows": plan.survey.rows,
            "all_counted": plan.survey.is_complete,
            "done": plan.done_before + tally.done,
            "failed": plan.ledger.counts["given_up"] + tally.failed,
            "filtered": plan.ledger.counts["filtered"] + tally.filtered,
            "rows_per_second": round((tally.ended - before) / (now - since), 3) if now > since else None,
            "errors": dict(tally.causes.most_common(_CAUSES)),
        }
