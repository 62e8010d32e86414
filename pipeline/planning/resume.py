"""Decides whether a run may resume from what its output folder holds, and under which settings."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from stages.core.errors import UsageError
from stages.engines.checkpoint import Checkpoint, find_checkpoint
from stages.engines.options import ModelOptions
from stages.engines.table import FUNCTION

# From a stored config to the keys that differ now and would change a result, each with a message.
ChangedKeys = Callable[[dict[str, Any]], dict[str, str]]


@dataclass(frozen=True)
class Asked:
    model: ModelOptions
    settings: dict[str, Any]  # as `run.json` would hold them
    shaping: dict[str, Any]  # those of them that shape a result
    changed_keys: ChangedKeys
    step: str = ""  # a step's results under other settings are done again, where a plain job is refused
    overwrite: bool = False
    redo: str | None = None


@dataclass(frozen=True)
class Resumed:
    checkpoint: Checkpoint
    config: dict[str, Any]  # for `run.json`
    fresh: bool  # whatever the folder holds is to be discarded
    settings_id: str = ""  # of `config`
    current_id: str = ""  # of what this run generates with
    redone_with: dict[str, dict[str, Any]] = field(default_factory=dict)
    notices: tuple[str, ...] = ()

    @property
    def accepted(self) -> tuple[str, ...]:
        return self.settings_id, *sorted(self.redone_with)


def has_results(output: Output) -> bool:
    return bool(output.parts("data") or output.parts("replaced"))


def has_rows(output: Output) -> bool:
    return has_results(output) or bool(output.parts("errors") or output.parts("skipped"))


def resume(output: Output, asked: Asked) -> Resumed:
    manifest, model = Manifest.load(output), asked.model
    if manifest is None and has_rows(output):
        raise UsageError(f"output.path: {output} holds parquet files that are not panscan's; choose another folder")
    if manifest and manifest.steps:
        raise UsageError(f"output.path: {output} holds the folders of a job with steps; choose another folder")
    if manifest is None or asked.overwrite:
        return _anew(asked, find_checkpoint(model), fresh=True)
    changes, checkpoint = asked.changed_keys(manifest.config), None
    by_content = bool(model.folder) or model.engine == FUNCTION
    if by_content or not any(key.startswith("model.") for key in changes):
        checkpoint = find_checkpoint(model, manifest.checkpoint)
        changes = _changes(manifest, changes, checkpoint.files, by_content)
    if not has_results(output) and (changes or not has_rows(output)):
        return _anew(asked, find_checkpoint(model), fresh=True)
    only_generation = all(key.startswith("generation.") for key in changes)
    if checkpoint and only_generation and (resumed := _continued(manifest, asked, checkpoint, bool(changes))):
        return resumed
    differences = "; ".join(changes.values())
    if asked.step:
        notice = f"The step has changed, so its rows are done again: {differences[:600]}."
        return _anew(asked, checkpoint or find_checkpoint(model), False, notice)
    some = ", or --redo EXPR to do only some rows with these" if only_generation else ""
    raise UsageError(
        f"{output} holds results from other settings: {differences}. "
        f"Choose another output.path, or pass --overwrite to discard them{some}"
    )


def _anew(asked: Asked, checkpoint: Checkpoint, fresh: bool, *notices: str) -> Resumed:
    own = _id_of(asked.shaping, checkpoint.commit, checkpoint.files) if asked.step else ""
    return Resumed(checkpoint, asked.settings, fresh, own, own, notices=notices)


def _continued(manifest: Manifest, asked: Asked, checkpoint: Checkpoint, differs: bool) -> Resumed | None:
    """With the folder's own `generation`, or with one that some of its rows are done again with."""
    current, others, generation = manifest.settings_id, dict(manifest.redone_with), asked.settings["generation"]
    if differs:
        known = (
            name
            for name, other in others.items()
            if not any(
                key.startswith("generation.") for key in asked.changed_keys(manifest.config | {"generation": other})
            )
        )
        if not (current := next(known, "")):
            if not asked.redo:
                return None
            others[current := _id_of(manifest.settings_id, generation)] = generation
    config = asked.settings | ({"generation": manifest.config["generation"]} if differs else {})
    unknown = manifest.model_files is None and checkpoint.files
    notice = "This output does not record its checkpoint's content. Today's is taken to be the same."
    return Resumed(checkpoint, config, False, manifest.settings_id, current, others, (notice,) if unknown else ())


def _id_of(*settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]


def _changes(
    manifest: Manifest, changes: dict[str, str], files: dict[str, str] | None, by_content: bool
) -> dict[str, str]:
    if files is not None and (before := manifest.model_files) is not None:
        if differing := sorted(name for name in files | before if files.get(name) != before.get(name)):
            names = ", ".join(differing[:3]) + (", …" if len(differing) > 3 else "")
            what = f"the checkpoint at model.name has changed, in {names}"
            changes.setdefault("model.name", "the function's file has changed" if names == "code" else what)
        elif by_content:  # a copy
            changes.pop("model.name", None)
            changes.pop("model.adapter", None)
    return changes
