"""Each expected value is what MMMU's own `eval_utils.py` gives."""

import pytest

from pipeline.results.evaluation.metrics.case import Case
from pipeline.results.evaluation.metrics.choice import chosen
from pipeline.results.evaluation.metrics.mmmu import mmmu

OPTIONS = ["a red cat", "a dog", "a bird"]


@pytest.mark.parametrize(
    ("reply", "reference", "options", "right"),
    [
        ("Not (A) at all, so it must be (B).", "B", OPTIONS, 1),
        ("A dog, so (C)", "A", OPTIONS, 0),
        ("B.", "B", OPTIONS, 1),
        ("It looks very much like A BIRD", "C", OPTIONS, 0),
        ("It looks very much like a Dog", "B", OPTIONS, 1),
        ("The total is 1,200.004 or so x = 1200.004", "1200", [], 1),
        ("12 apples, so the answer is 11", "12", [], 0),
        ("It is Paris, France.", "paris", [], 1),
        ("cab", "a", [], 0),
    ],
)
def test_replies_are_read_as_the_official_script_reads_them(reply, reference, options, right):
    assert mmmu([Case("x", reply, [reference], options, [], False)]) == [right]


def test_guesses_are_drawn_by_subject_and_number_and_a_failed_row_gets_none():
    ids = ["validation_Art_10", "validation_Art_2", "validation_Art_3", "validation_Art_Theory_1"]
    cases = [Case(name, "?", [letter], OPTIONS, [], name == ids[2]) for name, letter in zip(ids, "ACAA", strict=True)]
    assert mmmu(cases) == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("It must be (B), since it barks.", "B"),
        ("Either (A) or (B).", None),
        ("It is not (B).", None),
        ("So f(B) = 1", None),
    ],
)
def test_multiple_choice_reads_a_bracketed_letter_in_a_sentence(reply, letter):
    assert chosen(reply, OPTIONS) == letter
