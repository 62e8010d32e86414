"""Guesses how each reply goes on, so that one step can verify several tokens. A wrong guess changes no reply."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from stages.engines.transformers.batching.scheduler import Pace, Piece
from stages.engines.transformers.batching.sequence import Sequence

_LONGEST_DRAFT = 24
_LONGEST_SEARCH = 4  # tokens of the reply's end that are looked for in a source
_LONGEST_MATCH = 12  # longer ones share its chance
_LEAST_CHANCE = 0.25
_LEARNING_RATE = 0.03


class _Guess(NamedTuple):
    token: int
    chance: float  # that it and all before it are right


@dataclass
class _Source:
    """Tokens that a reply may be copying. They are held as characters, for the sake of `str.find`."""

    text: str
    chances: list[float]  # that a match goes on, by its length so far. All rows learn these together.
    place: int = 0  # where the match with the reply's end stops
    matched: int = 0
    anchor: int = 0  # where the last long match stopped

    def follow(self, written: str, is_own: bool) -> None:
        """Takes in the last token of `written`, the prompt and the reply. `is_own` if that is also the source."""
        if self.matched and self.place < len(self.text):
            hit, length = self.text[self.place] == written[-1], min(self.matched, _LONGEST_MATCH)
            self.chances[length] += _LEARNING_RATE * (hit - self.chances[length])
            self.place, self.matched = self.place + 1, self.matched + 1 if hit else 0
        else:
            self.matched = 0
        if is_own:
            self.text = written
        for length in range(min(_LONGEST_SEARCH, len(written)), self.matched, -1):
            ahead = -1 if is_own else self.text.find(written[-length:], self.anchor)
            if (start := ahead if ahead >= 0 else self.text.rfind(written[-length:], 0, -1)) >= 0:
                self.place, self.matched = start + length, length
                break
        if self.matched >= _LONGEST_SEARCH:
            self.anchor = self.place

    def guesses(self, least: float) -> list[_Guess]:
        found, chance = [], float(bool(self.matched))
        for length, character in enumerate(self.text[self.place : self.place + _LONGEST_DRAFT], self.matched):
            if (chance := chance * self.chances[min(length, _LONGEST_MATCH)]) < least:
                break
            found.append(_Guess(ord(character), chance))
        return found


@dataclass
class _Row:
    written: str
    followed: int  # tokens of the reply
    sources: list[_Source]  # first its own prompt and reply


class Drafter:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._rows: WeakKeyDictionary[Sequence, _Row] = WeakKeyDictionary()
        self._own_chances = [length / (length + 4) for length in range(_LONGEST_MATCH + 1)]
        self._page_chances = [length / (length + 1) for length in range(_LONGEST_MATCH + 1)]

    def drafts(self, decodes: list[Piece], most: int) -> dict[Piece, list[int]]:
        """At most `most` tokens in all: those whose chance is worth what they add to the step."""
        rows = len(decodes)
        if most <= 0 or not rows:
            return {}
        least = max(_LEAST_CHANCE, rows / (rows + self._pace.free_tokens))
        guesses = [(guess, piece) for piece in decodes for guess in self._guesses(piece, least)]
        guesses = sorted(guesses, key=lambda entry: -entry[0].chance)[:most]
        drafts: dict[Piece, list[int]] = {}
        if sum(guess.chance for guess, _ in guesses) >= self._pace.least_gain * rows:
            for guess, piece in guesses:
                drafts.setdefault(piece, []).append(guess.token)
        return drafts

    def _guesses(self, piece: Piece, least: float) -> list[_Guess]:
        sequence = piece.sequence
        if sequence.ran_out_alone:
            return []
        certain = sequence.forced[len(sequence.tokens) :] or (sequence.matcher and sequence.matcher.compute_ff_tokens())
        if certain:
            found = [_Guess(token, 1) for token in certain]
        else:
            options = (source.guesses(least) for source in self._caught_up(sequence).sources)
            found = max(options, key=lambda guesses: sum(guess.chance for guess in guesses))
        unread = piece.end - sequence.prompt_length - len(sequence.tokens)  # a token may still be on the device
        return found[unread:][: sequence.full_length - piece.end - 1]

    def _caught_up(self, sequence: Sequence) -> _Row:
        request, reply = sequence.request, sequence.tokens
        row = self._rows.get(sequence)
        if not row or len(reply) - row.followed > 2 * _LONGEST_DRAFT:
            start = max(0, len(reply) - 1)
            written = _text(token for token in request.token_ids + reply[:start] if token != request.image_token_id)
            page = [_Source(_text(request.text_layer), self._page_chances)] if request.text_layer else []
            row = self._rows[sequence] = _Row(written, start, [_Source(written, self._own_chances), *page])
        for token in reply[row.followed :]:
            row.written += chr(token)
            for number, source in enumerate(row.sources):
                source.follow(row.written, is_own=not number)
        row.followed = len(reply)
        return row


def _text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
