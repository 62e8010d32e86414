"""Follows a reply through a text that it may be copying, and learns how far to trust the match."""

from dataclasses import dataclass
from typing import NamedTuple

LONGEST_DRAFT = 24
NUMBER = "\0"  # the letter of every token that is a number

_SEARCHES = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24)  # lengths of the reply's end that are looked for
_SURE = 4  # a match this long marks the reply's place in the text
_NEAR = 8  # so does any within this many tokens after that place
_LONGEST_MATCH = 16  # longer ones share its chance
_LEARNING_RATE = 0.03


class Guess(NamedTuple):
    token: int
    chance: float  # that it and all before it are right


class Chances:
    """That a match goes on, by its length so far and by whether a number is next. All rows learn these together."""

    def __init__(self, doubt: int) -> None:
        self._table = [[length / (length + doubt)] * 2 for length in range(_LONGEST_MATCH + 1)]

    def of(self, length: int, letter: str) -> float:
        return self._table[min(length, _LONGEST_MATCH)][letter == NUMBER]

    def learn(self, length: int, letter: str, hit: bool) -> None:
        self._table[min(length, _LONGEST_MATCH)][letter == NUMBER] += _LEARNING_RATE * (hit - self.of(length, letter))


@dataclass
class DraftSource:
    tokens: list[int]
    letters: str  # one for each token, so that `str.find` can search them
    chances: Chances
    place: int = 0  # where the match with the reply's end stops
    matched: int = 0
    anchor: int = 0  # where the last sure match stopped

    def follow(self, written: "DraftSource") -> None:
        """Takes in the last token of `written`, the prompt and the reply, which may be this source too."""
        goes_on = False
        if self.matched and self.place < len(self.tokens):
            self.chances.learn(self.matched, self.letters[self.place], self.tokens[self.place] == written.tokens[-1])
            goes_on = self.letters[self.place] == written.letters[-1]
        self.place, self.matched = self.place + 1, (self.matched + 1) * goes_on
        if written is self:
            self._search_back()
        elif self.matched < _SURE:
            self._search_on(written.letters)
        if self.matched >= _SURE:
            self.anchor = self.place

    def guesses(self, least: float) -> list[Guess]:
        found, chance = [], float(bool(self.matched))
        for step, letter in enumerate(self.letters[self.place : self.place + LONGEST_DRAFT]):
            if (chance := chance * self.chances.of(self.matched + step, letter)) < least:
                break
            found.append(Guess(self.tokens[self.place + step], chance))
        return found

    def _search_back(self) -> None:
        for length in _SEARCHES:
            if length > self.matched:
                if (start := self.letters.rfind(self.letters[-length:], 0, -1)) < 0:
                    return
                self.place, self.matched = start + length, length

    def _search_on(self, written: str) -> None:
        """Markup interrupts a copy, which then goes on from about where it was."""
        for length in range(min(_SURE, len(written)), self.matched, -1):
            if (start := self.letters.find(written[-length:], self.anchor)) < 0:
                start = self.letters.rfind(written[-length:])
            if start >= 0:
                near = 0 <= start - self.anchor < _NEAR and written[-length:] != NUMBER
                self.place, self.matched = start + length, max(length, (_SURE - 1) * near)
                return
