"""`run.json`: what made an output folder, and how its last run went."""

import json
import re
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from pipeline.store.output import RUN_ID, Output
from stages.core.errors import UsageError
from stages.engines.checkpoint import Checkpoint

FORMAT_VERSION = 2
MANIFEST = "run.json"
_LIBRARIES = ("panscan", "ray", "torch", "torchvision", "transformers", "tokenizers", "pillow", "pyarrow", "vllm")
Status = Literal["running", "finished", "interrupted", "failed"]


class Manifest(BaseModel):
    format_version: int
    status: Status = "running"
    run_id: str
    config: dict[str, Any]
    model_commit: str | None
    model_files: dict[str, str] | None = None
    settings_id: str = ""  # of `config`, in a step's folder
    redone_with: dict[str, dict[str, Any]] = Field(default_factory=dict)  # other `generation` sections, by their ids
    executor: str | None = None  # "local" or "ray", if it had rows to do
    engine_died: bool = False  # and that ended the run
    versions: dict[str, str]
    counts: dict[str, int] = Field(default_factory=dict)
    errors: dict[str, int] = Field(default_factory=dict)
    timings: dict[str, Any] = Field(default_factory=dict)
    bottleneck: dict[str, Any] | None = None
    notices: list[str] = Field(default_factory=list)

    @classmethod
    def start(
        cls, run_id: str, settings: dict[str, Any], checkpoint: Checkpoint, version: int = FORMAT_VERSION
    ) -> "Manifest":
        return cls(
            format_version=version,
            run_id=run_id,
            config=settings,
            model_commit=checkpoint.commit,
            model_files=checkpoint.files,
            versions=_versions(),
            timings={"started": datetime.now(UTC).isoformat(timespec="seconds")},
        )

    @classmethod
    def load(cls, output: Output, name: str = MANIFEST) -> "Manifest | None":
        if (content := output.read(name)) is None:
            return None
        try:
            fields = json.loads(content)
            if fields["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{output} was written by a newer panscan; upgrade to open it")
            return cls.model_validate(fields)
        except (ValueError, ValidationError, KeyError, TypeError):
            raise UsageError(f"{output}/{name} is damaged, or is not panscan's; choose another folder") from None

    @classmethod
    def require(cls, output: Output) -> "Manifest":
        if manifest := cls.load(output):
            return manifest
        raise UsageError(f"{output} is not a panscan output: there is no {MANIFEST} in it; give a job's output.path")

    def save(self, output: Output, describes_folder: bool = True) -> None:
        """A run that stopped before it changed the folder leaves only its own record."""
        content = json.dumps(self.model_dump(), indent=2).encode() + b"\n"
        for name in [record_of(self.run_id), *([MANIFEST] if describes_folder else [])]:
            output.write(name, content)

    @property
    def steps(self) -> list[str]:
        """Their names, if this is the folder of a whole recipe."""
        return [step["name"] for step in self.config.get("steps") or []]

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.config["model"]["name"], self.model_commit, self.model_files)


@cache
def _versions() -> dict[str, str]:
    return {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}


def history(output: Output) -> Iterator[Manifest]:
    """The record of each run, from the latest."""
    for name in reversed(output.listing("runs")):
        if re.fullmatch(rf"{RUN_ID}\.json", name) and (manifest := Manifest.load(output, f"runs/{name}")):
            yield manifest


def outdated_note(count: int) -> str:
    return f"{count:,} result(s) are from before a step was changed, since the last run's input lacked their rows."


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(3)}"


def record_of(run_id: str) -> str:
    return f"runs/{run_id}.json"
