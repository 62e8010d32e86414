"""What an output folder already holds, what is left to do, and whether the two add up at the end."""

import json
from dataclasses import dataclass

import numpy as np

from pipeline.config import Config
from pipeline.keys import Keys, keys_of, merged, occurrences
from pipeline.manifest import Manifest, resolved
from pipeline.output import Folder, Output
from pipeline.read import Work
from pipeline.survey import Survey
from stages.errors import UsageError

_CHANGE_RESULTS = ("model.", "prompt.", "pan_and_scan.", "generation.", "decode.pdf_dpi", "input.reference_turn")


@dataclass(frozen=True)
class Audit:
    done: int
    failed: int
    missing: int
    doubled: int
    unlisted: int  # results whose ids the input does not have


def earlier_run(output: Output, config: Config, overwrite: bool) -> Manifest | None:
    """The run to go on from, if the folder has results to keep."""
    manifest = Manifest.load(output)
    if manifest is None and (output.parts("data") or output.parts("errors")):
        raise UsageError(f"output.path: {output} holds parquet files that are not panscan's; choose another folder")
    if manifest is None or overwrite or not output.parts("data"):
        return None
    # Validating fills in any key that was added since the folder was written.
    then, now = Config.model_validate(manifest.config).model_dump(mode="json"), resolved(config)
    changes = [
        f"{section}.{key} was {json.dumps(then[section][key])} and is now {json.dumps(value)}"
        for section in now
        if isinstance(now[section], dict)
        for key, value in now[section].items()
        if f"{section}.{key}".startswith(_CHANGE_RESULTS) and then[section][key] != value
    ]
    if changes:
        raise UsageError(
            f"{output} holds results from other settings: {'; '.join(changes)}. "
            "Choose another output.path, or pass --overwrite to discard them"
        )
    return manifest


def stored_keys(output: Output, folder: Folder) -> Keys:
    batches = (batch for part in output.parts(folder) for batch in output.batches(part, ["id"]))
    return merged(keys_of(batch["id"].to_pylist()) for batch in batches)


def remaining(survey: Survey, done: Keys) -> list[Work]:
    work = [Work(found.shard, np.sort(found.keys[occurrences(found.keys, done) == 0])) for found in survey.shards]
    return [part for part in work if len(part.keys)]


def audit(survey: Survey, output: Output) -> Audit:
    data, errors = stored_keys(output, "data"), stored_keys(output, "errors")
    done = failed = missing = doubled = listed = 0
    for shard in survey.shards:
        results, failures = occurrences(shard.keys, data), occurrences(shard.keys, errors)
        done += int(np.count_nonzero(results))
        failed += int(np.count_nonzero(failures))
        missing += int(np.count_nonzero(results + failures == 0))
        doubled += int(np.count_nonzero(results + failures > 1))
        listed += int(results.sum())
    return Audit(done, failed, missing, doubled, len(data) - listed)
