"""The settings that engines take."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from stages.options import Options


class ModelOptions(Options):
    name: str = Field(min_length=1)
    revision: str | None = None
    engine: Literal["transformers"] = "transformers"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    processor: dict[str, Any] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @field_validator("processor")
    @classmethod
    def _leaves_pan_and_scan_to_us(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if "pan_and_scan" in str(arguments):
            raise ValueError(
                "pan and scan has its own section, which works for any model: set pan_and_scan.enabled=true, and "
                "pan_and_scan.min_crop_size, max_num_crops or min_ratio_to_activate"
            )
        return arguments


class GenerationOptions(Options):
    max_new_tokens: int = Field(256, ge=1)
    temperature: float = Field(0, ge=0)
    top_k: int = Field(0, ge=0)  # 0: off
    top_p: float = Field(1, gt=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)  # None: the checkpoint's, as in `generate`
    seed: int = 0
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    stop_on_repetition: bool = True

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else () if stop is None else stop


class EngineOptions(Options):
    """How much an engine may use. None of it changes a result. None means: by the device."""

    max_batch: int | None = Field(None, ge=1)
    kv_cache_gb: float | None = Field(None, gt=0)
    prefix_cache_gb: float | None = Field(None, ge=0)
    feature_cache_gb: float | None = Field(None, ge=0)
    cuda_graphs: bool = True
    gpus_per_engine: float | None = Field(None, ge=0)
    engine_threads: int | None = Field(None, ge=1)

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
