"""Reads a chat completion. A reply is whole only if the server says so in words that we know."""

import json
import re
from collections.abc import Callable
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from stages.core.errors import RowError
from stages.core.generation import GenerationOptions
from stages.core.record import FinishReason, Reply
from stages.engines.openai.schemas import check_start, checked

Scrub = Callable[[str], str]  # makes a server's words fit to be stored

_ENDED = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", "tool_calls", "function_call")
_CUT = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
# A gateway may report `stop`, beside the provider's own reason. Those are too many to list the good ones.
_NATIVE_FILTER = re.compile("filter|safety|recitation|refus|prohibited|block|spii|guardrail|sensitive", re.IGNORECASE)


class WithheldError(RowError):
    """The service filtered the reply, or the model refused to give one."""

    @classmethod
    def since(cls, why: str) -> "WithheldError":
        return cls("no_reply", f"the server gave no whole reply: {why}")


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Token(BaseModel):
    logprob: float


class _Logprobs(BaseModel):
    content: list[_Token] | None = None


class _Filtered(BaseModel):
    content_filter_results: dict[str, Any] | None = None  # Azure's, by category

    @property
    def filtered_for(self) -> list[str]:
        results = (self.content_filter_results or {}).items()
        return [name for name, result in results if isinstance(result, dict) and result.get("filtered")]


class _Choice(_Filtered):
    message: _Message | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    stop_reason: Any = None  # vLLM's
    matched_stop: Any = None  # SGLang's


class _Usage(BaseModel):
    prompt_tokens: int | None = Field(None, ge=0, lt=2**31)
    completion_tokens: int | None = Field(None, ge=0, lt=2**31)


class Answer(BaseModel):
    choices: list[_Choice]
    usage: _Usage | None = None  # of all the choices together
    system_fingerprint: Any = None
    timings: Any = None  # llama.cpp's
    prompt_filter_results: list[_Filtered] | None = None

    @property
    def prompt_tokens(self) -> int | None:
        return self.usage.prompt_tokens if self.usage else None

    @property
    def completion_tokens(self) -> int:
        return (self.usage and self.usage.completion_tokens) or 0

    @property
    def is_from_a_checkpoint_server(self) -> bool:
        """These fill a sampling field that is left out from the checkpoint or their own flags, not as OpenAI does."""
        return bool(self.timings or self.choices[0].model_fields_set & {"stop_reason", "matched_stop"})


def read_answer(content: bytes, scrub: Scrub) -> Answer:
    try:
        answer = Answer.model_validate_json(content)
    except ValidationError:
        answer = Answer(choices=[])
    if categories := [name for prompt in answer.prompt_filter_results or () for name in prompt.filtered_for]:
        raise WithheldError.since(scrub(f"the prompt was filtered for {', '.join(categories)}"))
    if not answer.choices:
        start = scrub(content.decode(errors="replace"))
        raise RowError("bad_answer", f"the answer is not a chat completion: {start}", retryable=True)
    return answer


def replies_in(answer: Answer, options: GenerationOptions, scrub: Scrub) -> list[Reply]:
    usage = answer.usage or _Usage()
    return [
        _reply(choice, options, _Usage() if number else usage, scrub)
        for number, choice in enumerate(answer.choices[: options.n])
    ]


def _reply(choice: _Choice, options: GenerationOptions, usage: _Usage, scrub: Scrub) -> Reply:
    message = choice.message or _Message()
    reason, text = _finish_reason(choice, message, scrub), message.content or ""
    if message.tool_calls:  # a model that we run ourselves writes its calls into its text too
        text += "\n" + json.dumps([call.get("function") for call in message.tool_calls], ensure_ascii=False)
    reasoning = (message.reasoning or message.reasoning_content or "").strip() or None
    if reason == "stop" and message.content is None and not (text or reasoning):
        raise RowError("no_reply", "the server gave no whole reply: it has no content")
    if stops := [text.index(stop) for stop in options.stop if stop in text]:  # the server kept it, or ran past it
        reason, text = "stop", text[: min(stops)]
    text = text.strip()
    if options.constrained and reason == "stop" and (text or not reasoning):
        text = checked(text, options)
    elif options.constrained:
        check_start(text, options)
    tokens = choice.logprobs and choice.logprobs.content
    if options.logprobs and text and not tokens:
        raise RowError("no_logprobs", "the server does not honour generation.logprobs")
    mean = fmean(token.logprob for token in tokens) if options.logprobs and tokens else None
    return Reply(text, reason, [], [], mean, reasoning=reasoning, usage=(usage.prompt_tokens, usage.completion_tokens))


def _finish_reason(choice: _Choice, message: _Message, scrub: Scrub) -> FinishReason:
    given = (choice.finish_reason or "").lower()
    if (message.refusal or "").strip():
        raise WithheldError.since(scrub(f"the model refused: {message.refusal}"))
    if choice.filtered_for:
        raise WithheldError.since(scrub(f"it was filtered for {', '.join(choice.filtered_for)}"))
    if _NATIVE_FILTER.search(choice.native_finish_reason or ""):
        raise WithheldError.since(scrub(f"its provider's finish reason is {choice.native_finish_reason}"))
    if given in _BROKEN_OFF:
        raise RowError("no_reply", f"the server gave no whole reply: its finish reason is {given}", retryable=True)
    if given not in _ENDED + _CUT:
        raise WithheldError.since(scrub(f"its finish reason is {given}"))
    return "length" if given in _CUT else "stop"
