"""Decides whether a run may resume from what its output folder holds."""

from collections.abc import Callable
from typing import Any

from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from stages.core.errors import UsageError
from stages.engines.checkpoint import Checkpoint, find_checkpoint
from stages.engines.options import ModelOptions

# From a stored config to the keys that differ now and would change a result, each with a message.
ChangedKeys = Callable[[dict[str, Any]], dict[str, str]]


def has_results(output: Output) -> bool:
    return bool(output.parts("data") or output.parts("replaced"))


def earlier_run(
    output: Output, model: ModelOptions, changed_keys: ChangedKeys, overwrite: bool
) -> tuple[Manifest, Checkpoint] | None:
    """The run to resume from and its checkpoint, if the folder has rows to keep."""
    manifest = Manifest.load(output)
    if manifest is None and (has_results(output) or output.parts("errors")):
        raise UsageError(f"output.path: {output} holds parquet files that are not panscan's; choose another folder")
    if manifest is None or overwrite:
        return None
    changes = changed_keys(manifest.config)
    checkpoint = manifest.checkpoint
    if model.folder or not changes:
        checkpoint = find_checkpoint(model, checkpoint)
        changes = _changes(manifest, changes, checkpoint.files, is_folder=bool(model.folder))
    if not has_results(output) and (changes or not output.parts("errors")):
        return None
    if changes:
        raise UsageError(
            f"{output} holds results from other settings: {'; '.join(changes.values())}. "
            "Choose another output.path, or pass --overwrite to discard them"
        )
    return manifest, checkpoint


def _changes(
    manifest: Manifest, changes: dict[str, str], files: dict[str, str] | None, is_folder: bool
) -> dict[str, str]:
    if files is not None and (before := manifest.model_files) is not None:
        if differing := sorted(name for name in files | before if files.get(name) != before.get(name)):
            names = ", ".join(differing[:3]) + (", …" if len(differing) > 3 else "")
            changes.setdefault("model.name", f"the checkpoint at model.name has changed, in {names}")
        elif is_folder:  # a copy
            changes.pop("model.name", None)
            changes.pop("model.adapter", None)
    return changes
