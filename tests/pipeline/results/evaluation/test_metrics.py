"""Each metric, against the values that other tools gave for the same inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from pipeline.results.evaluation.metrics.case import Case, references_in
from pipeline.results.evaluation.metrics.choice import chosen
from pipeline.results.evaluation.metrics.table import METRICS

THEIRS = json.loads(Path(__file__).with_name("metric_values.json").read_text())


def measured(name, rows):
    """Each row's score, and that of them all."""
    metric = METRICS[name]
    tallies = np.array(metric.tallies([Case("", reply, refs, [], [], False) for reply, refs, *_ in rows]), float)
    return metric.row_value(tallies).tolist(), metric.value(tallies.sum(0, keepdims=True))[0]


@pytest.mark.parametrize("name", ["vqa_accuracy", "anls", "relaxed_accuracy", "cider"])
def test_rows_score_as_in_lmms_eval_and_pycocoevalcap(name):
    wanted = [value for _, _, value in THEIRS[name]]
    assert len(set(wanted)) > 1
    assert measured(name, THEIRS[name]) == (pytest.approx(wanted), pytest.approx(np.mean(wanted)))


@pytest.mark.parametrize("name", ["cer", "wer"])
def test_error_rates_are_jiwers(name):
    assert measured(name, THEIRS["errors"]["rows"])[1] == pytest.approx(THEIRS["errors"][name])


def test_bleu_is_sacrebleus_over_the_corpus():
    rows = [*THEIRS["cider"], ["x y z", ["a b"], 0], ["b a d c", ["a b c d e"], 0]]
    streams = [[refs[n] if n < len(refs) else None for _, refs, _ in rows] for n in range(4)]
    each, whole = measured("bleu", rows)
    assert whole == pytest.approx(sacrebleu.corpus_bleu([row[0] for row in rows], streams).score)
    assert each == pytest.approx([sacrebleu.sentence_bleu(reply, refs).score for reply, refs, _ in rows])


def test_vqa_accuracy_by_the_number_of_matches():
    rows = [("Two.", ["2"] * matches + ["3"] * (10 - matches)) for matches in (0, 1, 2, 3, 4, 10)]
    assert measured("vqa_accuracy", rows)[0] == pytest.approx([0, 0.3, 0.6, 0.9, 1, 1])


@pytest.mark.parametrize(
    ("name", "reply", "reference", "value"),
    [
        ("exact_match", " New  York.", "new york", 1),
        ("exact_match", "cafe\u0301", "Café", 1),
        ("exact_match", "New York City", "new york", 0),
        ("contains", "It costs $420, I think.", "420", 1),
        ("contains", "It costs 4200", "420", 0),
        ("contains", "It costs 1.420 or 420.5", "420", 0),
        ("contains", "I do not know", "no", 0),
        ("contains", "这是一只猫。", "猫", 1),
        ("relaxed_accuracy", "1.05", "1", 1),
        ("relaxed_accuracy", "0.0", "0", 1),
        ("relaxed_accuracy", "Infinity", "infinity", 1),
        *[("relaxed_accuracy", f"{text}.", text, 1) for text in ("No", "7.5", "30%")],
        ("relaxed_accuracy", "7.4", "7.5.", 1),
        ("exact_match", "猫。", "猫", 1),
        ("exact_match", "No .", "no", 1),
        ("vqa_accuracy", "", "the", 0),
    ],
)
def test_single_cases(name, reply, reference, value):
    assert measured(name, [(reply, [reference] * 10)])[0] == [value]


@pytest.mark.parametrize(
    ("cell", "references"),
    [
        ("a", ["a"]),
        (3.0, ["3"]),
        (0, ["0"]),
        (["a", 2.5, None, " "], ["a", "2.5"]),
        ([{"answer": "a", "answer_id": 1}, {"answer": 2}], ["a", "2"]),
        ("['a', 'b']", ["a", "b"]),
        ("[2014, 2016]", ["[2014, 2016]"]),
        ('{"total": 3}', ['{"total": 3}']),
        *[(nothing, []) for nothing in (None, "", [])],
    ],
)
def test_references_in_every_form(cell, references):
    assert references_in(cell) == references


@given(st.text(max_size=30), st.lists(st.text(max_size=20).filter(str.strip), min_size=1, max_size=3))
def test_any_text_gets_a_score_in_range(reply, references):
    for name in ("exact_match", "contains", "vqa_accuracy", "anls", "relaxed_accuracy"):
        assert 0 <= measured(name, [(reply, references)])[1] <= 1
    assert min(measured(name, [(reply, references)])[1] for name in ("cer", "wer", "bleu", "cider")) >= 0
    assert chosen(reply, references) in (None, *"ABC")
