"""The `evaluation` section."""

from pydantic import Field, field_validator, model_validator

from pipeline.evaluation.metrics import METRICS
from stages.core.options import Options, Texts


class EvaluationOptions(Options):
    reference: str | None = None
    metrics: Texts = ()
    group_by: Texts = ()
    options: Texts = ()
    thresholds: dict[str, float] = Field(default_factory=dict)
    seed: int = Field(0, ge=0)

    @field_validator("metrics")
    @classmethod
    def _are_known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in METRICS and ":" not in name and "." not in name:
                raise ValueError(f"{name} is neither module:function nor one of {', '.join(METRICS)}")
        return tuple(dict.fromkeys(names))

    @model_validator(mode="after")
    def _is_whole(self) -> "EvaluationOptions":
        if self.metrics and not self.reference:
            raise ValueError("metrics need evaluation.reference, the column with the right answers")
        if unscored := self.thresholds.keys() - self.metrics:
            raise ValueError(f"thresholds names {min(unscored)}, which is not in evaluation.metrics")
        return self

    def columns(self) -> dict[str, str]:
        """The input's columns that it names, each with its key."""
        named = {"reference": [self.reference or ""], "group_by": self.group_by, "options": self.options}
        return {name: f"evaluation.{key}" for key, names in named.items() for name in names if name}
