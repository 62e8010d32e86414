"""Finds a prompt that the server cut to fit its context, and answered all the same.

Ollama drops whole messages from the front, where each image and each text part counts as a message, and then tokens.
No count proves that, since tokenizers, images and prompt caches all vary. So counts only pick the suspects. The proof
is a second request with a few more words at the front: a server that reads the front counts more tokens for it.

Ollama also forgets the front of a prompt that fitted, once the reply has filled the context. There the counts do tell.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ValidationError

from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.request import Request
from stages.engines.openai.answers import Answer
from stages.engines.openai.client import Client
from stages.engines.openai.fields import FEW_TOKENS
from stages.engines.openai.messages import parts_of, text_part

_PADDING = "1, 2, 3. "
_OLLAMA = "fp_ollama"
_OLLAMA_CONTEXT = 2048  # the lowest default that it has had
_OLLAMA_VISION_FLOOR = 2048  # it raises a vision model's context to this, but still drops messages by the lower one
_OLLAMA_IMAGE_TOKENS = 768  # what it reckons for an image, when it chooses the messages to drop
_FEWEST_IMAGE_TOKENS = 64
_MOST_TURN_TOKENS = 16  # that a chat template puts around a message


class _Loaded(BaseModel):
    name: str
    context_length: int


class _Running(BaseModel):
    models: list[_Loaded]


@dataclass(frozen=True)
class _Size:
    parts: int
    images: int
    text_bytes: int
    fewest_tokens: int  # of its text, with any usual tokenizer

    @classmethod
    def of(cls, request: Request) -> "_Size":
        parts = [part for message in request.payload for part in parts_of(message)]
        text = " ".join(part.get("text", "") for part in parts).encode(errors="replace")
        words, tools = text.split(), json.dumps(request.tools)
        fewest = max(len(words), sum(map(len, words)) // 8)
        return cls(len(parts), sum("text" not in part for part in parts), len(text) + len(tools), fewest)


class Truncation:
    def __init__(self, client: Client, model: str, ask: Callable[[Request], Awaitable[Answer]], meter: Meter) -> None:
        self._client = client
        self._names = model.lower(), f"{model.lower()}:latest"
        self._ask = ask
        self._meter = meter
        self.trial_tokens = 0  # of the trial's prompt: about those of the chat template alone
        self._read_whole = 0  # the `fewest_tokens` of the longest suspect that was cleared
        self._one_at_a_time = asyncio.Lock()

    async def check(self, request: Request, answer: Answer) -> None:
        if not (counted := answer.prompt_tokens):
            return
        size = _Size.of(request)
        if answer.system_fingerprint == _OLLAMA:
            context = await self._ollamas_context()  # each time, since it may load the model anew
            if context and (read := counted + answer.completion_tokens - 1) > context:  # all but the reply's last token
                raise _too_long(f"which holds {context:,} tokens, where the prompt and the reply need {read:,} or more")
            if self._may_not_fit_ollama(size, counted, context):
                await self._prove_whole(request, counted)
        elif self._looks_cut(size, counted):
            async with self._one_at_a_time:  # each is paid for, and may clear those that wait
                if self._looks_cut(size, counted) and await self._prove_whole(request, counted):
                    self._read_whole = size.fewest_tokens

    def _looks_cut(self, size: _Size, counted: int) -> bool:
        """For any other server, such as a proxy before Ollama. One whose count never changes tells nothing."""
        fills_a_context = counted % 1024 in (0, 1023)
        is_odd = counted < size.fewest_tokens or fills_a_context
        return is_odd and counted != self.trial_tokens and size.fewest_tokens > self._read_whole

    def _may_not_fit_ollama(self, size: _Size, counted: int, told: int | None) -> bool:
        if told == _OLLAMA_VISION_FLOOR and size.parts > 1:
            return True
        context = told or _OLLAMA_CONTEXT
        around = self.trial_tokens + _MOST_TURN_TOKENS * size.parts
        may_drop_messages = around + size.text_bytes + _OLLAMA_IMAGE_TOKENS * size.images > context
        may_drop_tokens = 2 * counted >= context  # it keeps a whole context of them, or in later versions half
        with_images = self.trial_tokens + size.text_bytes // 3 + _FEWEST_IMAGE_TOKENS * size.images
        return may_drop_messages or may_drop_tokens or (size.images > 0 and counted < with_images)

    async def _ollamas_context(self) -> int | None:
        with suppress(RowError, ValidationError):
            for model in _Running.model_validate_json(await self._client.get("api/ps")).models:
                if model.name.lower() in self._names:
                    return model.context_length
        self._meter.notice(f"Ollama does not tell its context, so it is taken as {_OLLAMA_CONTEXT:,} tokens.")
        return None

    async def _prove_whole(self, request: Request, counted: int) -> bool:
        """Fails the row if its prompt was cut. False if the server would not say."""
        options = request.options.model_copy(update={"n": 1, "max_new_tokens": FEW_TOKENS})
        try:
            padded = await self._ask(replace(request, options=options, payload=_padded(request.payload)))
        except RowError as error:
            if error.retryable:
                raise
            self._meter.notice(f"A check for a cut prompt failed with {error.kind}, so its row's reply was kept.")
            return False
        if padded.prompt_tokens == counted:
            raise _too_long(f"and read only {counted:,} tokens of it")
        return True


def _too_long(what: str) -> RowError:
    advice = "give it a longer context (for Ollama, OLLAMA_CONTEXT_LENGTH or the model's num_ctx)"
    return RowError("too_long", f"the server cut the prompt to fit its context, {what}; {advice}")


def _padded(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Ollama never drops a system message, so the padding goes into the first of the others."""
    at = next((number for number, message in enumerate(messages) if message["role"] != "system"), 0)
    content = messages[at]["content"]
    content = _PADDING + content if isinstance(content, str) else [text_part(_PADDING), *content]
    return [*messages[:at], messages[at] | {"content": content}, *messages[at + 1 :]]
