"""Keeps control tokens in a row's text from acting as such.

A tokenizer looks for its special tokens first, and normalises the rest afterwards. So a separator put inside `<image>`
hides it, from the processor too, and a normaliser that deletes it leaves plain characters to be tokenized
as they would be anywhere else.
"""

import re
from functools import cache
from itertools import pairwise
from typing import Any

from stages.core.conversation import Text
from stages.core.errors import RowError
from stages.engines.transformers import internals

_SEPARATOR = "\ufdd1\ufdef\ufdd2"  # noncharacters, which Unicode sets aside for a program's own use


def unescaped(prompt: str) -> str:
    return prompt.replace(_SEPARATOR, "")


def control_tokens(processor: Any, marker: str) -> set[str]:
    of_images = set(processor.image_token_ids)  # a tokenizer may not call them special
    added = processor.tokenizer.added_tokens_decoder
    tokens = {token.content for number, token in added.items() if token.special or number in of_images}
    return {token for token in (*tokens, *map(str, processor.all_special_multimodal_tokens), marker) if token.strip()}


class ControlTokenEscaper:
    def __init__(self, processor: Any, marker: str, reasoning_markers: tuple[str, ...]) -> None:
        """A tokenizer seldom calls the `reasoning_markers` special, and templates look for them in a turn's text."""
        self._tokenizer = processor.tokenizer
        tokens = sorted({*control_tokens(processor, marker), *reasoning_markers}, key=len, reverse=True)
        self._pattern = re.compile(f"(?=({'|'.join(map(re.escape, tokens))}))")
        self._beginnings = {token[:end] for token in tokens for end in range(1, len(token))}
        self._longest = len(tokens[0])
        self._check = cache(self._check_uncached)
        internals.delete_before_tokenizing(self._tokenizer, _SEPARATOR)

    def __call__(self, part: Text) -> str:
        text = part.text
        from_row = b"".join(bytes([not span.trusted]) * len(span.text) for span in part.spans)
        starts = set()
        for match in self._pattern.finditer(text):
            if any(from_row[match.start() : match.end(1)]):
                self._check(match[1])
                starts.add(match.start())
        # The next part could finish a token that this one begins.
        end = len(text.rstrip())
        if end and from_row[end - 1] and hasattr(self._tokenizer, "backend_tokenizer"):
            starts.update(at for at in range(max(0, end - self._longest), end) if text[at:end] in self._beginnings)
        cuts = [0, *sorted(start + 1 for start in starts), len(text)]
        return _SEPARATOR.join(text[start:stop] for start, stop in pairwise(cuts))

    def _check_uncached(self, token: str) -> None:
        ids = self._tokenizer.encode(token[0] + _SEPARATOR + token[1:], add_special_tokens=False)
        if self._tokenizer.convert_tokens_to_ids(token) in ids or not hasattr(self._tokenizer, "backend_tokenizer"):
            raise RowError(
                "control_token",
                f"the row's text holds {token}, which this tokenizer cannot spell out as plain characters; "
                "prompt.allow_control_tokens lets it act as a control token",
            )
