"""Reads which option a text names, and never guesses."""

import re
from string import ascii_uppercase

from pipeline.evaluation.text import folded

_UNKNOWN_COUNT = 10  # the letters that count where a row's options are not given
_LEAD = re.compile(r"\b(?:answer|option|choice)(?:\s+is)?\b[\s:]*(?:option\b\s*)?", re.IGNORECASE)
_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\]]?[.:]?")
_FIRST = re.compile(r"[(\[]?([A-Z])(?:[)\]]|[.:,](?!\w)|[ \t]*\n| because\b)")
_LETTER = re.compile(r"(?<![\w.'-])([A-Z])(?![\w'-])")
_BRACKETED = re.compile(r"(?<!\w)\(([A-Z])\)(?! is (?:not|wrong|incorrect)\b)")
_AS_A_WORD = re.compile(r"(?<![\w(])[AI] (?!or\b|and\b|is\b)(?=[a-z])")


def chosen(text: str, options: list[str]) -> str | None:
    """The letter. The text must be, start with, announce or bracket one option, and name no other."""
    letters = set(ascii_uppercase[: len(options) or _UNKNOWN_COUNT])
    text = text.replace("*", "").strip()
    if letter := _whole(text, options, letters):
        return letter
    starts = [text, *(text[lead.end() :] for lead in _LEAD.finditer(text) if not _denied(text[: lead.start()]))]
    found = {_whole(start, options, letters) or _leading(start, options, letters) for start in starts} - {None}
    begun = {match[1] for start in starts if (match := _FIRST.match(start))} & letters
    if not found and not begun:
        found = _bracketed(text, letters)
    return found.pop() if found and len(found | begun) == 1 else None


def _bracketed(text: str, letters: set[str]) -> set[str | None]:
    """As in `It must be (B), a cat`."""
    named = [match for match in _BRACKETED.finditer(text) if match[1] in letters]
    return set() if any(_denied(text[: match.start()]) for match in named) else {match[1] for match in named}


def _denied(before: str) -> bool:
    return bool(re.search(r"(\bnot|n't|\bwrong|\bincorrect)( the| be)?\s*$", before, re.IGNORECASE))


def _whole(text: str, options: list[str], letters: set[str]) -> str | None:
    if (match := _ALONE.fullmatch(text)) and match[1].upper() in letters:
        return match[1].upper()
    named = [
        letter
        for letter, option in zip(ascii_uppercase, options, strict=False)
        if folded(option.replace("*", "")) == folded(text)
    ]
    return named[0] if len(named) == 1 and text else None


def _leading(text: str, options: list[str], letters: set[str]) -> str | None:
    if not (match := _FIRST.match(text)) or match[1] not in letters:
        return None
    rest = text[match.end() :].strip()
    if options and (own := options[ascii_uppercase.index(match[1])].replace("*", "").strip()) and rest.startswith(own):
        rest = rest.removeprefix(own)  # which may hold letters, as in `Both A and B`
    elif len(rest) > 1 and _whole(rest, options, letters) not in (None, match[1]):
        return None
    others = set(_LETTER.findall(_AS_A_WORD.sub("", rest))) & letters
    return match[1] if others <= {match[1]} else None
