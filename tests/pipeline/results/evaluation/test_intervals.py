"""How often an interval holds the truth, on samples from a population whose score is known."""

import numpy as np
import pytest
from scipy import stats

from pipeline.results.evaluation.intervals import Bags, difference_of, score_of
from pipeline.results.evaluation.metrics.case import Case
from pipeline.results.evaluation.metrics.table import METRICS, metric_named

SIZE = 400


def means(values):
    return np.column_stack([values, np.ones(SIZE)])


def texts(name, rng, wrong):
    """Sentences of many lengths. A share of the replies is empty, or has other words."""
    cases = []
    for number in range(SIZE):
        words = [f"w{n}" for n in rng.integers(500, size=rng.integers(4, 30))]
        reply = words if number >= wrong * SIZE else [w if rng.random() < 0.3 else "x" for w in words] * (number % 2)
        cases.append(Case("", " ".join(reply), [" ".join(words)], [], [], False))
    return np.array(METRICS[name].tallies(cases), float)


POPULATIONS = {  # each is a metric, and its rows' tallies
    "half right": ("exact_match", lambda rng: means(np.arange(SIZE) % 2)),
    "90% right": ("exact_match", lambda rng: means(np.arange(SIZE) % 10 > 0)),
    "2% right": ("exact_match", lambda rng: means(np.arange(SIZE) % 50 == 0)),
    "anls": ("anls", lambda rng: means(rng.choice([0, 0.6, 0.9, 1], SIZE, p=[0.08, 0.02, 0.2, 0.7]))),
    "cider": ("cider", lambda rng: means(rng.exponential(1, SIZE).clip(0, 10))),
    "a judge from 1 to 5": ("judge", lambda rng: means(rng.choice([1, 3, 4, 5], SIZE, p=[0.05, 0.6, 0.1, 0.25]))),
    "wer": ("wer", lambda rng: texts("wer", rng, 0.1)),
    "bleu": ("bleu", lambda rng: texts("bleu", rng, 0.1)),
    "low bleu": ("bleu", lambda rng: texts("bleu", rng, 0.95)),
}


def interval(metric, tallies, seed=0):
    return score_of(metric, bags := Bags().add(tallies), bags, seed)


def coverage(population, rows, trials, changed=None):
    """Of the score or, where B swaps that share of A's rows for its best ones, of the difference."""
    (name, make), rng = POPULATIONS[population], np.random.default_rng(1)
    metric, a = metric_named(name), make(rng)
    b, best = a.copy(), np.argsort(metric.row_value(a) * (1 if metric.lower_is_better else -1))[:4]
    redrawn = rng.random(SIZE) < (changed or 0)
    b[redrawn] = a[rng.choice(best, redrawn.sum())]
    first, second = metric.value(np.array([a.sum(0), b.sum(0)]))
    truth, held = first if changed is None else second - first, 0
    for seed, drawn in enumerate(rng.integers(SIZE, size=(trials, rows))):
        found = interval(metric, a[drawn], seed) if changed is None else difference_of(metric, a[drawn], b[drawn], seed)
        held += found.low <= truth <= found.high
    return held / trials


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr("pipeline.results.evaluation.intervals._MOST_RESAMPLES", 1000)


@pytest.mark.parametrize("changed", [None, 0.2], ids=["score", "difference"])
@pytest.mark.parametrize("population", POPULATIONS)
def test_intervals_keep_their_coverage_on_few_rows(population, changed, few_resamples):
    """No lower than chance would bring a true 95%, once in a thousand times."""
    floor = stats.binom.ppf(0.001, 100, 0.95) / 100
    assert min(coverage(population, rows, 100, changed) for rows in (3, 15)) >= floor


@pytest.mark.parametrize(("right", "rows"), [(6, 6), (0, 1), (0, 40), (3, 10), (600, 2000), (49_997, 50_000)])
def test_right_or_wrong_rows_get_the_interval_of_clopper_and_pearson(right, rows):
    found = interval(METRICS["exact_match"], np.column_stack([np.arange(rows) < right, np.ones(rows)]))
    wanted = stats.binomtest(right, rows).proportion_ci()
    assert (found.low, found.high) == pytest.approx(wanted, abs=0.03 * (wanted.high - wanted.low))


def test_on_many_rows_a_difference_gets_the_paired_t_interval():
    rng = np.random.default_rng(0)
    a = rng.random(5000)
    b = (a + rng.normal(0.02, 0.2, 5000)).clip(0, 1)
    found = difference_of(METRICS["anls"], *(np.column_stack([x, np.ones(5000)]) for x in (a, b)), 0)
    wanted = stats.ttest_rel(b, a).confidence_interval()
    assert (found.low, found.high) == pytest.approx(wanted, abs=0.1 * (wanted.high - wanted.low))
