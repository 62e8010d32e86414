"""Stops a job whose rows nearly all fail for one retryable cause, such as a server that is down."""

from collections import Counter, deque

from pipeline.errors import RunFailedError
from stages.core.record import Record

_NEARLY_ALL = 0.95


def outcomes_of(records: list[Record]) -> list[str]:
    """For each row, the cause of a retryable failure, or an empty string.

    Rows that failed in an earlier run are left out, or the dead links that gather in a scheduled job would stop it.
    """
    failures = (
        record.failure for record in records if not (record.failure and (record.failed_before or record.skipped))
    )
    return [failure.cause if failure and failure.retryable else "" for failure in failures]


class CircuitBreaker:
    def __init__(self, rows: int) -> None:
        self._recent: deque[str] = deque(maxlen=rows)
        self.cause = ""

    def note(self, outcomes: list[str]) -> None:
        self._recent.extend(outcomes)
        if outcomes and len(self._recent) == self._recent.maxlen:
            cause, count = Counter(self._recent.copy()).most_common(1)[0] if self._recent else ("", 0)
            self.cause = cause if count >= _NEARLY_ALL * len(self._recent) else ""

    def check(self, examples: dict[str, str]) -> None:
        if self.cause:
            raise RunFailedError(
                f"nearly all of the last {len(self._recent):,} rows failed in {self.cause}, such as "
                f"{examples[self.cause][:300]} (stop_after_failures=0 goes on regardless)"
            )
