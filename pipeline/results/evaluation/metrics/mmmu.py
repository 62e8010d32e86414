"""MMMU's accuracy, by the rules of its official script, for multiple-choice and open questions alike."""

import random
import re
from contextlib import suppress
from string import ascii_uppercase

from pipeline.results.evaluation.metrics.case import Case

_SEED = 42  # the script's, for its guesses
_FEWEST_WORDS = 6  # in a reply that is searched for an option's text
_LEADS = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
_MARKS = ",.!?;:'"
_GROUPED = re.compile(r"-?(?<!\w)\d\d?\d?(,\d\d\d)+(?!\w)")
_WITH_EXPONENT = re.compile(r"-?\d+(\.\d+)?e[-+]?\d+", re.IGNORECASE)
_PLAIN = re.compile(r"-?(\d*\.\d+|\d+(?!\w))(?!\d|,|e[-+]?\d)", re.IGNORECASE)
_ID = re.compile(r"(.*?)_?(\d{0,9})", re.DOTALL)


def mmmu(cases: list[Case]) -> list[float]:
    """A reply that names no option gets a guess. They are drawn in the script's order: by subject, then number."""
    guesses, right = random.Random(_SEED), {}
    for case in sorted(cases, key=_place):
        if case.failed:
            right[case.id] = False
        elif case.options:
            letter = _option_in(case.reply, case.options) or guesses.choice(ascii_uppercase[: len(case.options)])
            right[case.id] = letter in case.references
        else:
            right[case.id] = _holds_answer(case.reply, case.references)
    return [float(right[case.id]) for case in cases]


def _place(case: Case) -> tuple[str, int]:
    match = _ID.fullmatch(case.id)
    assert match
    return match[1], int(match[2] or 0)


def _option_in(reply: str, options: list[str]) -> str | None:
    """The last that is named, in the first of these forms that any is: `(B)`, a lone `B`, its text."""
    for mark in _MARKS:
        reply = reply.strip(mark)
    text, letters = f" {reply} ", ascii_uppercase[: len(options)]
    searches = [[text.rfind(form.format(letter)) for letter in letters] for form in ("({})", " {} ")]
    if len(text.split()) >= _FEWEST_WORDS:
        searches.append([text.lower().rfind(option.lower()) for option in options])
    return next((letters[places.index(max(places))] for places in searches if max(places) >= 0), None)


def _holds_answer(reply: str, references: list[str]) -> bool:
    claims = _claims(reply.strip().strip(".").lower())
    # The script looks for each spelling by itself, so 1,200 also gives 200.
    numbers = [
        found[0] for claim in claims for form in (_GROUPED, _WITH_EXPONENT, _PLAIN) for found in form.finditer(claim)
    ]
    given, wanted = ({form for text in texts for form in _forms(text)} for texts in (claims + numbers, references))
    return any(
        answer in said if isinstance(answer, str) and isinstance(said, str) else answer == said
        for said in given
        for answer in wanted
    )


def _claims(reply: str) -> list[str]:
    """Of each line, the shortest end that follows a word such as `is`."""
    claims, lines = [], reply.split("\n")
    for number, line in enumerate(lines, 1):
        claim = ""
        for lead in (*_LEADS, "=") if number == len(lines) else _LEADS:
            if lead in line and (len(end := line.split(lead)[-1].strip()) < len(claim) or not claim):
                claim = end
        claims += [claim] if claim and claim not in set(_MARKS) else []
    return claims or [reply]


def _forms(text: str) -> list[str | float]:
    with suppress(ValueError):
        return [round(float(text.replace(",", "")), 2)]
    text = text.strip().lower()
    return [f" {text}", f"{text} "] if len(text) == 1 else [text]
