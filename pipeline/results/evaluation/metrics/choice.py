"""Reads which option a text settles on, and never guesses.

A text mentions options in turn. One that it announces (`The answer is C`, a box, the opening letter) replaces any
before it. One that it only points to (`(C)`, `it is C`) does so only after words such as `wait`.
"""

import re
from bisect import bisect
from collections.abc import Iterator
from string import ascii_uppercase
from typing import Literal, NamedTuple

from pipeline.results.evaluation.metrics.text import folded

_UNKNOWN_COUNT = 10  # the letters that count where a row's options are not given
_NEAR = 400  # characters on either side of a mention that can bear on it
_BOX_MARK = "\N{SQUARED DOT OPERATOR}"
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}|<answer>([^<]*)</answer>")
_FONT = re.compile(r"\\(?:text|math)[a-z]*\s*\{([^{}]*)\}")
_STYLE = re.compile(r"""[*$`"“”]|\\[][()]|(?<!\w)_+|_+(?!\w)""")

_BE = r"(?:\s+(?:is|(?:must|should|would|will|has to|seems to|appears to) be)|'s)"
_SURELY = r"(?:[\s,]+(?:therefore|thus|then|actually|clearly|definitely|probably|(?:most )?likely|indeed|still),?)?"
_NOUN = r"(?:(?:option|choice|letter)\b[\s:]*)?"
_LEAD = re.compile(
    rf"(?:(?P<announces>\A|{_BOX_MARK}|\b(?:answer(?: to (?:the|this|your) question| here)?"
    rf"|(?:correct|right|best|final|my|the) (?:option|choice|one|letter))(?:{_BE}\b{_SURELY}|(?=\s*[:=-]))"
    r"|\b(?:I|we)(?:'ll|'d| will| would)? (?:choose|pick|select|go with)\b|\banswer to\b|\bfinal answer\b)"
    rf"|(?P<points>\b(?:it|that){_BE}\b{_SURELY}"
    r"|\b(?:actually|wait|no|sorry|so|thus|therefore|I meant?|make that|correction)\b,?)"
    rf"|\b(?:option|choice|answer)\b|(?<=\bnot )|(?<!\w)(?=\((?-i:[A-Z])\))|(?<![\w(])(?=(?-i:[A-Z]) is\b))"
    rf"(?:[\s:=]|-\s)*{_NOUN}",
    re.IGNORECASE,
)
_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\]]?:?")
_LETTER = re.compile(r"[(\[]([A-Za-z])[)\]]|([A-Z])(?![\w']|[.-]\w)\)?|([a-z])(?:\)|(?=\.?[ \t]*(?:\n|$)))")
_AS_A_WORD = re.compile(r"[AI] (?!(?:or|and|is|because|since|as)\b)\w")
_CLAUSE_END = re.compile(r"[ \t]*(?:[.,;!。](?!\w)|\n|$)| (?:because|since|as|instead|after all)\b")
_LABEL = re.compile(r"\n[ \t-]*(?:Option )?\(?([A-Z])[.):]")
_ANOTHER = re.compile(
    rf"[ ,]*(?:(?:or(?: maybe)?|/) *{_NOUN}{_BOX_MARK}?\(?[A-Z]\b"
    rf"|(?:,|and|&) *{_NOUN}{_BOX_MARK}?\(?[A-Z]\b(?!'|\)? (?!or\b|and\b|are\b)[a-z]))"
)
_IS_RIGHT = re.compile(
    r" is (?:the )?(?:(?:correct|right|best)(?: answer| option| choice| one)?|answer)\b"
    r"(?! (?!because|since|as)\w)"
)
_IS_WRONG = re.compile(r"[ .:-]*(?:is not|isn't|can't be|cannot be|(?:is )?(?:wrong|incorrect))\b", re.IGNORECASE)
_DENIED = re.compile(
    rf"(?:(?:\bnot|n't|\bwrong|\bincorrect|\brather than|\binstead of)(?: the| be| think(?: that)?(?: the)?)?"
    rf"|(?-i:\b[A-Z])\)?(?:,? or|,? and|/))\s*{_NOUN}$",
    re.IGNORECASE,
)
_SUPPOSED = re.compile(r"\b(?:if|unless|whether|otherwise|might|tempt\w+|some(?:one)? (?:would|may))\b", re.IGNORECASE)
_SENTENCE = re.compile(r"[.!?;]\s|\n|\b(?:but|so|therefore|thus)\b")
_SECOND_THOUGHT = re.compile(
    r"\b(?:wait|actually|sorry|correction|I meant?|make that|mistake|no(?=[,.])"
    r"|on (?:second thoughts?|reflection)|reconsider\w*)\b",
    re.IGNORECASE,
)


class _Mention(NamedTuple):
    letter: str | None  # None if it gives several
    force: Literal["announced", "pointed to", "discussed", "denied"]
    start: int
    end: int


def chosen(text: str, options: list[str]) -> str | None:
    """The letter."""
    if letter := _whole(text, options):  # before styles go, since options may differ by a `*` or a `$` alone
        return letter
    text = _BOX.sub(lambda box: _unboxed(box[1] or box[2] or "", options), text)
    text, options = _plain(text), list(map(_plain, options))
    if letter := _whole(text, options):
        return letter
    announced, end, turns = False, 0, [turn.start() for turn in _SECOND_THOUGHT.finditer(text)]
    held, discussed, denied = set[str | None](), set[str | None](), set[str | None]()
    for mention in _mentions(text, options):
        reconsiders = bisect(turns, mention.start) > bisect(turns, end)
        if mention.force == "announced" or (mention.force == "pointed to" and reconsiders):
            held, announced, end = {mention.letter}, True, mention.end
        elif mention.force == "pointed to" and not announced:
            held.add(mention.letter)
        elif mention.force == "discussed":
            discussed.add(mention.letter)
        elif mention.force == "denied":
            denied.add(mention.letter)
            if reconsiders and mention.letter in held:
                held, announced = set(), False
    found = held or discussed - denied
    return found.pop() if len(found) == 1 else None


def _plain(text: str) -> str:
    return _STYLE.sub("", _FONT.sub(r"\1", text)).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").strip()


def _unboxed(content: str, options: list[str]) -> str:
    letter = chosen(content.replace("\\ ", " "), options)
    return f"{_BOX_MARK}({letter})" if letter else content


def _letters(options: list[str]) -> str:
    return ascii_uppercase[: len(options) or _UNKNOWN_COUNT]


def _whole(text: str, options: list[str]) -> str | None:
    """The option whose letter or text is all of this."""
    text = folded(text)
    if (match := _ALONE.fullmatch(text)) and match[1].upper() in _letters(options):
        return match[1].upper()
    named = [letter for letter, option in zip(ascii_uppercase, options, strict=False) if folded(option) == text]
    return named[0] if len(named) == 1 and text else None


def _mentions(text: str, options: list[str]) -> Iterator[_Mention]:
    end = 0
    for lead in _LEAD.finditer(text):
        start, before = lead.end(), text[max(0, lead.start() - _NEAR) : lead.start()]
        by_text = lead["announces"] is not None or lead["points"] is not None
        if start < end or not (named := _named(text[start : start + _NEAR], options, by_text)):
            continue
        letter, end = named[0], start + named[1]
        after = text[end : end + _NEAR]
        is_last_word = bool(_CLAUSE_END.match(after))
        if _DENIED.search(before[-40:]) or _IS_WRONG.match(after):
            yield _Mention(letter, "denied", start, end)
        elif after.startswith("?") or (_SUPPOSED.search(_SENTENCE.split(before)[-1]) and _BOX_MARK not in lead[0]):
            continue
        elif _IS_RIGHT.match(after) or lead["announces"]:
            yield _Mention(letter, "announced", start, end)
        elif not lead.start() and (is_last_word or after.startswith((":", " -")) or text[end - 1] in ")]"):
            yield _Mention(letter, "discussed" if re.match(" (is|would|has) ", after) else "announced", start, end)
        elif is_last_word and lead["points"]:
            yield _Mention(letter, "pointed to", start, end)
        elif lead[0] or text[start] == "(":
            yield _Mention(letter, "discussed", start, end)


def _named_by_text(text: str, options: list[str]) -> tuple[str | None, int] | None:
    longest = max(map(len, options), default=0) + 2  # with a full stop, and a space before it
    for stop in reversed([stop for stop in _CLAUSE_END.finditer(text, 0, longest + 12) if stop.start() <= longest]):
        if letter := _whole(text[: stop.start()], options):
            following = _CLAUSE_END.split(re.sub("^ (or|and) ", "", text[stop.end() :]))[0].partition(" or ")[0]
            return letter if _whole(following, options) in (None, letter) else None, stop.start()
    return None


def _named(text: str, options: list[str], by_text: bool) -> tuple[str | None, int] | None:
    """The option that the text starts with, and where its naming ends."""
    match = None if _AS_A_WORD.match(text) else _LETTER.match(text)
    if not match or (letter := "".join(match.groups("")).upper()) not in _letters(options):
        return _named_by_text(text, options) if by_text else None
    end, own = match.end(), options[ascii_uppercase.index(letter)].removesuffix(".") if options else ""
    line = text[end:].partition("\n")[0].lstrip(".:, ")
    if own and (repeated := re.match(rf"[.:, -]*{re.escape(own)}(?!\w)", text[end:], re.IGNORECASE)):
        end += repeated.end()  # which may hold letters, as in `Both A and B`
    elif match[0].islower() and not _CLAUSE_END.match(text, end):  # as the parts of a question are numbered
        return None
    elif _whole(line, options) not in (None, letter):
        return None, end
    label = _LABEL.search(text, end)
    is_list = line and label and label[1] != letter and (letter == "A" or "\n" not in text[end : label.start()])
    return None if is_list or _ANOTHER.match(text, end) or re.match(r" \(?[A-Z][.)] ", text[end:]) else letter, end
