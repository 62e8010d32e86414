"""Whether a run may go on from what its output folder holds."""

import json

from pipeline.config import Config
from pipeline.manifest import Manifest, resolved
from pipeline.output import Output
from stages.errors import UsageError

_CHANGE_RESULTS = ("model.", "prompt.", "pan_and_scan.", "generation.", "decode.pdf_dpi", "input.reference_turn")
_MAY_MOVE = ("model.base_url", "model.api_key_env")


def earlier_run(output: Output, config: Config, overwrite: bool) -> Manifest | None:
    """The run to go on from, if the folder has results to keep."""
    manifest = Manifest.load(output)
    if manifest is None and (output.parts("data") or output.parts("errors")):
        raise UsageError(f"output.path: {output} holds parquet files that are not panscan's; choose another folder")
    if manifest is None or overwrite:
        return None
    # Validating fills in any key that was added since the folder was written.
    then, now = Config.model_validate(manifest.config).model_dump(mode="json"), resolved(config)
    changes = [
        f"{section}.{key} was {json.dumps(then[section][key])} and is now {json.dumps(value)}"
        for section in now
        if isinstance(now[section], dict)
        for key, value in now[section].items()
        if f"{section}.{key}".startswith(_CHANGE_RESULTS)
        and f"{section}.{key}" not in _MAY_MOVE
        and then[section][key] != value
    ]
    if not output.parts("data") and (changes or not output.parts("errors")):
        return None
    if changes:
        raise UsageError(
            f"{output} holds results from other settings: {'; '.join(changes)}. "
            "Choose another output.path, or pass --overwrite to discard them"
        )
    return manifest
