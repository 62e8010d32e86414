"""The engine's generating half: a request for each row, and a reply from whatever the server answers."""

import asyncio
import json
from statistics import fmean
from typing import Any

import jsonschema
from pydantic import BaseModel, Field, ValidationError

from stages.core.errors import RowError, UsageError, first_line
from stages.core.generation import GenerationOptions
from stages.core.meter import Meter
from stages.core.record import FinishReason, Reply
from stages.core.request import Request
from stages.engines.base import Activity, BaseEngine, row_seed
from stages.engines.openai.client import Client
from stages.engines.options import ModelOptions

_ENDED = (None, "stop", "eos", "eos_token", "end_turn", "stop_sequence")
_CUT = ("length", "max_tokens", "model_length")
_TRIAL_TOKENS = 16


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None


class _Token(BaseModel):
    logprob: float


class _Logprobs(BaseModel):
    content: list[_Token] | None = None


class _Choice(BaseModel):
    message: _Message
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

    async def generate(self, request: Request) -> Reply:
        self._trial = self._trial or asyncio.create_task(self._try_the_settings())
        await self._trial
        with self._activity.request():
            return await self._ask(request)

    async def close(self) -> None:
        await self._client.close()

    async def _try_the_settings(self) -> None:
        """One request with no row in it, so that what would fail every row stops the job."""
        options = self._generation
        if not options.constrained:
            options = options.model_copy(update={"max_new_tokens": _TRIAL_TOKENS})
        try:
            await self._ask(Request("", [], options, payload=[{"role": "user", "content": "Say hello."}]))
        except RowError as error:
            if error.kind in ("connection", "bad_answer") or not (error.retryable or error.kind == "no_reply"):
                raise UsageError(f"model.base_url: a trial request to {self._client.address} failed: {error}") from None

    async def _ask(self, request: Request) -> Reply:
        options = request.options
        try:
            answer = _Answer.model_validate_json(content := await self._client.post(self._body(request)))
        except ValidationError:
            start = self._client.scrubbed(content.decode(errors="replace"))
            raise RowError("bad_answer", f"the answer is not a chat completion: {start}", retryable=True) from None
        choice, usage = answer.choices[0], answer.usage or _Usage()
        reason, text = self._finish_reason(choice), choice.message.content or ""
        if stops := [text.index(stop) for stop in options.stop if stop in text]:  # the server kept it, or ran past it
            reason, text = "stop", text[: min(stops)]
        text = text.strip()
        if options.constrained and reason == "stop":
            text = _checked(text, options)
        tokens = choice.logprobs and choice.logprobs.content
        if options.logprobs and text and not tokens:
            raise RowError("no_logprobs", "the server does not honour generation.logprobs")
        mean = fmean(token.logprob for token in tokens) if options.logprobs and tokens else None
        return Reply(text, reason, [], [], mean, usage=(usage.prompt_tokens, usage.completion_tokens))

    def _body(self, request: Request) -> dict[str, Any]:
        options, schema = request.options, _schema(request.options)
        structure = {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}
        body = {
            "model": self._model.name,
            "messages": request.payload,
            "max_tokens": options.max_new_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p if options.temperature else None,
            "seed": row_seed(request) if options.temperature else None,
            "stop": list(options.stop) or None,
            "logprobs": options.logprobs or None,
            "response_format": structure if options.constrained else None,
        }
        return {name: value for name, value in (body | self._model.engine_args).items() if value is not None}

    def _finish_reason(self, choice: _Choice) -> FinishReason:
        given = choice.finish_reason and choice.finish_reason.lower()
        if given in _CUT:
            return "length"
        if choice.message.content is None or given in ("content_filter", "error", "abort"):
            why = self._client.scrubbed(choice.message.refusal or f"its finish reason is {given}")
            raise RowError("no_reply", f"the server gave no whole reply: {why}", given in ("error", "abort"))
        if given not in _ENDED:
            self._meter.notice(f"The server's finish reason {given!r:.40} is not known, and is stored as stop.")
        return "stop"


def _schema(options: GenerationOptions) -> dict[str, Any] | None:
    """The API has no list of choices, and wants an object at the top of a schema."""
    if not options.choices:
        return options.json_schema
    properties = {"choice": {"type": "string", "enum": list(options.choices)}}
    return {"type": "object", "properties": properties, "required": ["choice"], "additionalProperties": False}


def _checked(text: str, options: GenerationOptions) -> str:
    """Some servers accept a schema, and ignore it."""
    try:
        jsonschema.validate(value := json.loads(text), _schema(options))
    except (ValueError, RecursionError, jsonschema.ValidationError) as error:
        key = "choices" if options.choices else "json_schema"
        raise RowError("not_structured", f"the server did not enforce generation.{key}: {first_line(error)}") from None
    return value["choice"] if options.choices else text
