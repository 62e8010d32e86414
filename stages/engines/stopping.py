"""When a reply ends, and what its text is."""

from collections.abc import Callable
from typing import Any

from stages.core.record import FinishReason, Reply
from stages.core.request import Request
from stages.engines.repetition import is_looping

# Tokens decoded ahead of those that matter. A tokenizer may drop the space that starts a text, or split a character.
_CONTEXT = 6


class Stopping:
    def __init__(self, stop_tokens: set[int], decode: Callable[[list[int]], str]) -> None:
        self.stop_tokens = stop_tokens
        self.decode = decode

    @classmethod
    def of(cls, tokenizer: Any, listed: int | list[int] | None) -> "Stopping":
        """Stops on the tokenizer's token, and on those that the checkpoint's generation config lists."""
        tokens = {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id}
        known = {token for token in tokens if token is not None}
        return cls(known, lambda ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def reason(self, request: Request, tokens: list[int]) -> FinishReason | None:
        """Why the reply ends with its latest token, if it does."""
        if tokens[-1] in self.stop_tokens:
            return "stop"
        if stops := request.options.stop:
            longest = max(len(stop.encode()) for stop in stops)  # a token holds one byte or more
            tail = self._text(request, tokens, max(0, len(tokens) - longest - _CONTEXT))
            if any(stop in tail for stop in stops):
                return "stop"
        if request.options.stop_on_repetition is not False and is_looping(tokens, self.decode):
            return "repetition"
        return "length" if len(tokens) >= request.options.max_new_tokens else None

    def reply(self, request: Request, tokens: list[int], reason: FinishReason, logprob: float = 0) -> Reply:
        """`logprob` is the sum over the tokens."""
        text = self._text(request, tokens[:-1] if tokens[-1] in self.stop_tokens else tokens, 0)
        end = min((text.index(stop) for stop in request.options.stop if stop in text), default=len(text))
        mean = logprob / len(tokens) if request.options.logprobs else None
        whole = (request.reply_start + text[:end]).strip()
        return Reply(whole, reason, request.token_ids, tokens, mean, at_stop_string=end < len(text))

    def _text(self, request: Request, tokens: list[int], start: int) -> str:
        if start:
            return self.decode(tokens[start:])
        context = request.token_ids[-_CONTEXT:]
        before, whole = self.decode(context), self.decode(context + tokens)
        return whole[len(before) :] if whole.startswith(before) else self.decode(tokens)
