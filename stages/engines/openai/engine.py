"""The engine's generating half: a request for each row, and a reply from whatever the server answers."""

import asyncio
import json
import re
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from stages.core.errors import RowError, UsageError
from stages.core.generation import GenerationOptions
from stages.core.meter import Meter
from stages.core.record import FinishReason, Reply
from stages.core.request import Request
from stages.engines.base import Activity, BaseEngine, row_seed
from stages.engines.openai.client import Client, RefusedError
from stages.engines.openai.schemas import checked, response_format
from stages.engines.options import ModelOptions

_ENDED = (None, "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls")
_CUT = ("length", "max_tokens", "model_length")
_TRIAL_TOKENS = 16
_DISPENSABLE = ("temperature", "top_p", "seed", "stop")  # we apply stop strings ourselves
_UNSUPPORTED = re.compile(r"unsupported|not support", re.IGNORECASE)
_SPENT_ON_THINKING = "output limit was reached"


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


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = Field(None, ge=0, lt=2**31)
    completion_tokens: int | None = Field(None, ge=0, lt=2**31)


class _Answer(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class ServedEngine(BaseEngine):
    def __init__(self, model: ModelOptions, generation: GenerationOptions, client: Client, meter: Meter) -> None:
        self._model = model
        self._generation = generation
        self._client = client
        self._meter = meter
        self._activity = Activity(meter)
        self._trial: asyncio.Task[None] | None = None
        self._renamed: dict[str, str | None] = {}  # fields that the server has refused, with those that it wants
        self._takes_n = True

    async def generate(self, request: Request) -> Reply:
        return (await self._replies(request))[0]

    async def samples(self, request: Request, start: int = 0) -> list[Reply]:
        """In one request. A server that refuses or ignores `n` is asked for the rest one by one."""
        if (wanted := request.options.n) == 1 or request.options.second_try or not self._takes_n:
            return await super().samples(request, start)
        try:
            replies = await self._replies(request)
        except RefusedError as error:
            if error.kind not in ("http_400", "http_422"):
                raise
            replies = []
        if len(replies) < wanted:
            replies += await super().samples(request, len(replies))
            self._takes_n = False
            self._meter.notice("The server does not honour generation.n, so each sample is a request of its own.")
        return replies

    async def _replies(self, request: Request) -> list[Reply]:
        self._trial = self._trial or asyncio.create_task(self._try_the_settings())
        await self._trial
        with self._activity.request():
            return await self._ask(request)

    async def close(self) -> None:
        await self._client.close()

    async def _try_the_settings(self) -> None:
        """One request with no row in it, so that what would fail every row stops the job."""
        options = self._generation.model_copy(update={"n": 1})
        if not options.constrained:
            options = options.model_copy(update={"max_new_tokens": _TRIAL_TOKENS})
        try:
            await self._ask(Request("", [], options, payload=[{"role": "user", "content": "Say hello."}]))
        except RowError as error:
            harmless = error.retryable or error.kind == "no_reply" or _SPENT_ON_THINKING in error.message
            if error.kind in ("connection", "bad_answer") or not harmless:
                raise UsageError(f"model.base_url: a trial request to {self._client.address} failed: {error}") from None
        self._client.key_works = True

    async def _post(self, request: Request) -> bytes:
        while True:
            try:
                return await self._client.post(body := self._body(request), is_trial=not request.id)
            except RefusedError as error:
                if not self._adapt(error, body.keys() - self._model.engine_args.keys()):
                    raise

    def _adapt(self, error: RefusedError, sent: set[str]) -> bool:
        """Renames or drops a field of ours that the server does not take, if the error is about one."""
        if error.kind not in ("http_400", "http_422") or not _UNSUPPORTED.search(error.message):
            return False
        if "max_tokens" in sent and "max_completion_tokens" in error.message:
            self._renamed["max_tokens"] = "max_completion_tokens"
            self._meter.notice("The server wants max_completion_tokens, so generation.max_new_tokens is sent as that.")
            return True
        for name in sent.intersection(_DISPENSABLE):
            if name == error.field or re.search(rf"['`\"]{name}['`\"]", error.message):
                self._renamed[name] = None
                outcome = "panscan applies it to the replies" if name == "stop" else "the server's own default holds"
                self._meter.notice(f"The server refuses generation.{name}, so it is not sent, and {outcome}.")
                return True
        return False

    async def _ask(self, request: Request) -> list[Reply]:
        try:
            answer = _Answer.model_validate_json(content := await self._post(request))
        except ValidationError:
            start = self._client.scrubbed(content.decode(errors="replace"))
            raise RowError("bad_answer", f"the answer is not a chat completion: {start}", retryable=True) from None
        usage = answer.usage or _Usage()  # of all the choices together
        return [
            self._reply(choice, request.options, _Usage() if number else usage)
            for number, choice in enumerate(answer.choices[: request.options.n])
        ]

    def _reply(self, choice: _Choice, options: GenerationOptions, usage: _Usage) -> Reply:
        message = choice.message or _Message()
        if message.tool_calls:  # a model that we run ourselves writes its calls into its text too
            calls = json.dumps([call.get("function") for call in message.tool_calls], ensure_ascii=False)
            message.content = f"{message.content or ''}\n{calls}"
        reasoning = (message.reasoning or message.reasoning_content or "").strip() or None
        reason, text = self._finish_reason(choice, message), message.content or ""
        if stops := [text.index(stop) for stop in options.stop if stop in text]:  # the server kept it, or ran past it
            reason, text = "stop", text[: min(stops)]
        text = text.strip()
        if options.constrained and reason == "stop" and (text or not reasoning):
            text = checked(text, options)
        tokens = choice.logprobs and choice.logprobs.content
        if options.logprobs and text and not tokens:
            raise RowError("no_logprobs", "the server does not honour generation.logprobs")
        mean = fmean(token.logprob for token in tokens) if options.logprobs and tokens else None
        return Reply(
            text, reason, [], [], mean, reasoning=reasoning, usage=(usage.prompt_tokens, usage.completion_tokens)
        )

    def _body(self, request: Request) -> dict[str, Any]:
        options = request.options
        body = {
            "model": self._model.name,
            "messages": request.payload,
            "tools": request.tools or None,
            "max_tokens": options.max_new_tokens,
            "n": options.n if options.n > 1 else None,
            "temperature": options.temperature,
            "top_p": options.top_p if options.temperature else None,
            "seed": row_seed(request) if options.temperature else None,
            "stop": list(options.stop) or None,
            "logprobs": options.logprobs or None,
            "response_format": response_format(options) if options.constrained else None,
        }
        body = {sent: value for name, value in body.items() if (sent := self._renamed.get(name, name))}
        return {name: value for name, value in (body | self._model.engine_args).items() if value is not None}

    def _finish_reason(self, choice: _Choice, message: _Message) -> FinishReason:
        given = choice.finish_reason and choice.finish_reason.lower()
        if given in _CUT:
            return "length"
        thought = given in _ENDED and (message.reasoning or message.reasoning_content)
        if (message.content is None and not thought) or given in ("content_filter", "error", "abort"):
            why = self._client.scrubbed(message.refusal or f"its finish reason is {given}")
            raise RowError("no_reply", f"the server gave no whole reply: {why}", given in ("error", "abort"))
        if given not in _ENDED:
            self._meter.notice(f"The server's finish reason {given!r:.40} is not known, and is stored as stop.")
        return "stop"
