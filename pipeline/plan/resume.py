"""Decides whether a step may resume from what its folder holds, and under which settings."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.store import migrate
from pipeline.store.files import Output
from pipeline.store.manifest import Manifest, affecting_results, history
from pipeline.store.parts import StepFolder
from stages.core.errors import UsageError
from stages.engines.checkpoint import Checkpoint, find_checkpoint
from stages.engines.options import ModelOptions
from stages.engines.table import FUNCTION


@dataclass(frozen=True)
class Requested:
    model: ModelOptions
    config: dict[str, Any]  # as `run.json` would hold it
    # From a stored config to the keys that differ now and would change a result, each with a message.
    changed_keys: Callable[[dict[str, Any]], dict[str, str]]
    overwrite: bool = False
    redo: str | None = None


@dataclass(frozen=True)
class Settings:
    checkpoint: Checkpoint
    config: dict[str, Any]  # for `run.json`
    is_new: bool = False  # nothing that the folder holds counts
    settings_id: str = ""  # of `config`
    current_id: str = ""  # of what this run generates with
    redone_with: dict[str, dict[str, Any]] = field(default_factory=dict)
    notices: tuple[str, ...] = ()

    @property
    def accepted(self) -> tuple[str, ...]:
        return self.settings_id, *sorted(self.redone_with)


def resume(output: Output, folder: StepFolder, asked: Requested) -> Settings:
    """Under other settings a step's rows are done again, and a plain job, whose prefix is empty, is refused."""
    manifest, place = folder.manifest, f"{output}/{folder.prefix}".rstrip("/")
    if manifest is None and folder.all_parts:
        raise UsageError(f"output.path: {place} holds parquet files that are not panscan's; choose another folder")
    if manifest is None or asked.overwrite or not folder.all_parts:
        return _anew(folder, asked, is_new=True)
    found, changes = _compared(manifest, asked)
    if found:
        return found
    if not folder.has_results:
        return _anew(folder, asked, is_new=True)
    differences = "; ".join(changes.values())
    if folder.prefix:
        notice = f"The step has changed, so its rows are done again: {differences[:600]}."
        # If the change undoes an earlier one, the results from before that can come back.
        earlier = (
            _compared(one, asked)[0]
            for one in history(output, folder.prefix)
            if one.settings_id != manifest.settings_id
        )
        return replace(next(filter(None, earlier), None) or _anew(folder, asked, is_new=False), notices=(notice,))
    only_generation = all(key.startswith("generation.") for key in changes)
    some = ", or --redo EXPR to do only some rows with these" if only_generation else ""
    raise UsageError(
        f"{output} holds results from other settings: {differences}. "
        f"Choose another output.path, or pass --overwrite to discard them{some}"
    )


def _compared(manifest: Manifest, asked: Requested) -> tuple[Settings | None, dict[str, str]]:
    """The settings with which that run's results go on, if any, and what has changed since."""
    changes, model = asked.changed_keys(manifest.config), asked.model
    by_content = bool(model.folder) or model.engine == FUNCTION
    if not by_content and any(key.startswith("model.") for key in changes):
        return None, changes
    checkpoint = find_checkpoint(model, manifest.checkpoint).hashed(manifest.checkpoint)
    then, now = migrate.recorded_files(manifest, checkpoint), checkpoint.files
    if then is not None and now is not None:
        if differing := sorted(name for name in now | then if now.get(name) != then.get(name)):
            names = ", ".join(differing[:3]) + (", …" if len(differing) > 3 else "")
            what = "the function" if checkpoint.code else "the checkpoint at model.name"
            changes.setdefault("model.name", f"{what} has changed, in {names}")
        elif by_content:  # a copy
            changes = {key: text for key, text in changes.items() if key not in ("model.name", "model.adapter")}
    if not all(key.startswith("generation.") for key in changes):
        return None, changes
    return _continued(manifest, asked, checkpoint, bool(changes)), changes


def _anew(folder: StepFolder, asked: Requested, is_new: bool) -> Settings:
    checkpoint = find_checkpoint(asked.model).hashed(folder.manifest.checkpoint if folder.manifest else None)
    own = _id_of(affecting_results(asked.config), checkpoint.commit, checkpoint.files) if folder.prefix else ""
    return Settings(checkpoint, asked.config, is_new, own, own)


def _continued(manifest: Manifest, asked: Requested, checkpoint: Checkpoint, differs: bool) -> Settings | None:
    """With the folder's own `generation`, or with one that some of its rows are done again with."""
    current, others, generation = manifest.settings_id, dict(manifest.redone_with), asked.config["generation"]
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
    config = asked.config | ({"generation": manifest.config["generation"]} if differs else {})
    return Settings(checkpoint, config, False, manifest.settings_id, current, others)


def _id_of(*settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
