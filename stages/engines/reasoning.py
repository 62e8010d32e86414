"""Keeps a thinking model's reasoning apart from its answer, for any engine that takes token ids.

What must hold for the answer alone takes two requests: one that thinks freely, and one that goes on from there.
"""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from stages.core.record import Reply
from stages.core.request import Request
from stages.core.thinking import Thinking

Generate = Callable[[Request], Awaitable[Reply]]

_FREE = {"json_schema": None, "choices": (), "rank": (), "stop": ()}
_OTHER_SEED = 2**32  # or the answer would draw the same numbers as the reasoning


async def think_and_answer(generate: Generate, request: Request, thinking: Thinking) -> Reply:
    options = request.options
    apart = options.constrained or options.stop or options.max_thinking_tokens is not None or request.candidates
    if apart and (thinking.state == "open" or (thinking.state == "undecided" and await _opens(generate, request))):
        return await _in_two_parts(generate, request, thinking)
    reply = await generate(request)
    reasoning, answer = thinking.split(reply.text)
    return replace(reply, text=answer, reasoning=reasoning)


async def _opens(generate: Generate, request: Request) -> bool:
    assert request.thinking
    tokens = min(len(request.thinking.opening_ids) + 1, request.options.max_new_tokens)  # white space may come first
    return (await generate(_free(request, tokens))).text.startswith(request.thinking.opening)


async def _in_two_parts(generate: Generate, request: Request, thinking: Thinking) -> Reply:
    options = request.options
    reply, reasoning = Reply("", "length", request.token_ids, []), None
    budget = options.max_new_tokens
    if options.max_thinking_tokens is not None:
        opening = 0 if thinking.state == "open" else len(thinking.opening_ids)
        budget = min(budget, opening + options.max_thinking_tokens)
    if budget:
        reply = await generate(_free(request, budget, stop=(thinking.closing,)))
        reasoning = reply.text.removeprefix(thinking.opening).strip() or None
    tokens, forced = reply.completion_token_ids, reply.finish_reason == "length"
    unanswered = replace(reply, text="", reasoning=reasoning)
    if not forced and not reply.at_stop_string:
        return unanswered
    if forced:
        tokens = tokens + thinking.forced_closing_ids
    if forced or options.constrained or request.candidates:
        tokens = tokens + thinking.gap_ids
    if len(tokens) >= options.max_new_tokens:
        return replace(unanswered, finish_reason="length")
    answer = await generate(_continued(request, tokens))
    whole = tokens + answer.completion_token_ids
    return replace(answer, reasoning=reasoning, prompt_token_ids=request.token_ids, completion_token_ids=whole)


def _free(request: Request, most_tokens: int, stop: tuple[str, ...] = ()) -> Request:
    options = request.options.model_copy(update=_FREE | {"max_new_tokens": most_tokens, "stop": stop})
    return replace(request, options=options, candidates=[])


def _continued(request: Request, tokens: list[int]) -> Request:
    options = request.options
    rest = {"max_new_tokens": options.max_new_tokens - len(tokens), "seed": options.seed + _OTHER_SEED}
    padded = {
        name: np.concatenate([values, np.zeros((len(tokens), *values.shape[1:]), values.dtype)])
        for name, values in request.token_inputs.items()
    }
    return replace(
        request,
        token_ids=request.token_ids + tokens,
        options=options.model_copy(update=rest),
        token_inputs=padded,
        key=request.key and hashlib.sha256(request.key + repr(tokens).encode()).digest(),
        reply_start="",
    )
