"""The settings that engines take."""

import os
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator, model_validator

from stages.core.grammar import check_grammar, grammar_of
from stages.core.options import Options, Texts


class ModelOptions(Options):
    name: str = Field(min_length=1)
    revision: str | None = None
    engine: Literal["transformers", "vllm", "openai"] = "transformers"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    processor: dict[str, Any] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    engine_args: dict[str, JsonValue] = Field(default_factory=dict)
    base_url: str | None = Field(None, pattern=r"^https?://\S+$")
    api_key_env: str | None = None

    @property
    def folder(self) -> str | None:
        """The absolute path, if the name is that of a checkpoint on disk."""
        path = os.path.expanduser(self.name)
        return os.path.abspath(path) if self.engine != "openai" and os.path.isdir(path) else None

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not (name.isidentifier() and name.isupper()):
            raise ValueError("must be the name of an environment variable, in capitals, and not the key itself")
        return name

    @field_validator("processor")
    @classmethod
    def _leaves_pan_and_scan_to_us(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if "pan_and_scan" in str(arguments):
            raise ValueError(
                "pan and scan has its own section, which works for any model: set pan_and_scan.enabled=true, and "
                "pan_and_scan.min_crop_size, max_num_crops or min_ratio_to_activate"
            )
        return arguments


class SecondTry(Options):
    """The sampling for a reply that did not end by itself. None keeps the first try's."""

    temperature: float = Field(0.7, ge=0)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)


class GenerationOptions(Options):
    max_new_tokens: int = Field(256, ge=1)
    temperature: float = Field(0, ge=0)
    top_k: int = Field(0, ge=0)  # 0: off
    top_p: float = Field(1, gt=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)  # None: the checkpoint's, as in `generate`
    seed: int = 0
    stop: Texts = ()
    stop_on_repetition: bool | None = None  # None: where the engine can
    json_schema: dict[str, JsonValue] | None = None
    choices: tuple[Annotated[str, Field(pattern=r"(?s)^\S(.*\S)?$")], ...] = ()
    rank: Texts = ()  # the column, or columns, with a row's options
    logprobs: bool = False
    second_try: SecondTry | None = None

    @property
    def grammar(self) -> str | None:
        return grammar_of(self.json_schema, self.choices)

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or bool(self.choices)

    def for_second_try(self) -> "GenerationOptions":
        assert self.second_try
        return self.model_copy(update=self.second_try.model_dump(exclude_none=True) | {"seed": self.seed + 1})

    @field_validator("json_schema")
    @classmethod
    def _can_be_enforced(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if grammar := grammar_of(schema, ()):
            check_grammar(grammar)
        return schema

    @model_validator(mode="after")
    def _one_kind_of_reply(self) -> "GenerationOptions":
        given = {
            "json_schema": self.json_schema is not None,
            "choices": self.choices,
            "stop": self.stop,
            "rank": self.rank,
        }
        if self.rank and (
            self.temperature or self.top_k or self.top_p < 1 or self.repetition_penalty or self.second_try
        ):
            raise ValueError("rank draws no tokens, so it takes no sampling settings and no second_try")
        if len(names := [name for name, value in given.items() if value]) > 1:
            raise ValueError(f"{' and '.join(names)} cannot go together")
        return self


class EngineOptions(Options):
    """How much an engine may use. None of it changes a result. None means: by the device."""

    max_batch: int | None = Field(None, ge=1)
    kv_cache_gb: float | None = Field(None, gt=0)
    prefix_cache_gb: float | None = Field(None, ge=0)
    feature_cache_gb: float | None = Field(None, ge=0)
    cuda_graphs: bool = True
    gpus_per_engine: float | None = Field(None, ge=0)
    engine_threads: int | None = Field(None, ge=1)
    concurrency: int = Field(64, ge=1)
    requests_per_minute: float | None = Field(None, gt=0)
    request_timeout: float = Field(600, gt=0)
    request_retries: int = Field(5, ge=0)

    @field_validator("gpus_per_engine")
    @classmethod
    def _whole_or_part_of_one(cls, gpus: float | None) -> float | None:
        if gpus and gpus > 1 and not gpus.is_integer():
            raise ValueError("must be a whole number, or a part of one GPU")
        return gpus

    @property
    def gpu_share(self) -> float:
        return min(1, self.gpus_per_engine or 1)

    def batch_limit(self, gpu: bool) -> int:
        return self.max_batch or (256 if gpu else 64)
