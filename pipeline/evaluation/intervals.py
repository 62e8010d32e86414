"""95% intervals, by resampling rows."""

from dataclasses import dataclass

import numpy as np

from pipeline.evaluation.metrics import Floats

_RESAMPLES = 1000
_DRAWS_AT_ONCE = 2**18
_MOST_BAGS = 20_000


@dataclass(frozen=True)
class Score:
    value: float
    low: float
    high: float
    n: int

    @classmethod
    def of(cls, values: Floats, rows: int) -> "Score":
        """From a metric's values over `resampled_sums`."""
        low, high = np.nanpercentile(values[1:], [2.5, 97.5])
        return cls(float(values[0]), float(low), float(high), rows)

    def text(self, sign: str = "") -> str:
        return f"{self.value:{sign}.3f} ({self.low:{sign}.3f} to {self.high:{sign}.3f})"


class Bags:
    """Rows' tallies in bounded memory. Beyond so many, rows are dealt into bags, which are resampled in their place."""

    def __init__(self) -> None:
        self.sums: Floats = np.zeros((0, 0))
        self.scored = 0
        self._rows = 0

    def add(self, tallies: Floats) -> None:
        sums = np.zeros((min(_MOST_BAGS, self._rows + len(tallies)), tallies.shape[1]))
        sums[: len(self.sums), : self.sums.shape[1]] = self.sums
        np.add.at(sums, np.arange(self._rows, self._rows + len(tallies)) % _MOST_BAGS, tallies)
        self.sums, self._rows, self.scored = sums, self._rows + len(tallies), self.scored + int(tallies.any(1).sum())


def resampled_sums(tallies: list[Floats], seed: int) -> list[Floats]:
    """For each [rows, tallies], the sums over the rows themselves and then over each resample. All share the draws."""
    whole, rng = np.hstack(tallies), np.random.default_rng(seed)
    rows, sums = len(whole), [whole.sum(0, keepdims=True)]
    step = max(1, _DRAWS_AT_ONCE // rows)
    for done in range(0, _RESAMPLES, step):
        count = min(step, _RESAMPLES - done)
        draws = rng.integers(rows, size=(count, rows)) + rows * np.arange(count)[:, None]
        sums.append(np.bincount(draws.ravel(), minlength=count * rows).reshape(count, rows).astype(float) @ whole)
    return np.hsplit(np.vstack(sums), np.cumsum([part.shape[1] for part in tallies])[:-1])
