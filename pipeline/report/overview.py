"""What the page says of a run as a whole."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass

from pipeline.evaluation.scores import Scores
from pipeline.monitoring.summary import STAGES
from pipeline.store.manifest import Manifest
from pipeline.store.output import RUN_ID, Output

_BINS = 8


@dataclass(frozen=True)
class Overview:
    output: Output
    manifest: Manifest
    scores: Scores | None
    counts: dict[str, int]
    causes: Counter[str]
    charts: dict[str, dict[str, float]]


def overview_of(output: Output) -> Overview:
    manifest = Manifest.require(output)
    prompts, replies, endings = Counter[int | None](), Counter[int | None](), Counter[str]()
    for part in output.parts("data"):
        for batch in output.batches(part, ["prompt_tokens", "completion_tokens", "finish_reason"]):
            prompts.update(batch["prompt_tokens"].to_pylist())
            replies.update(batch["completion_tokens"].to_pylist())
            endings.update(batch["finish_reason"].to_pylist())
    causes = Counter(f"{row['stage']}: {row['error']}" for row in output.rows("errors", ["stage", "error"]))
    counts = {
        "results": endings.total(),
        "failed": causes.total(),
        **({"skipped": manifest.counts["filtered"]} if manifest.counts.get("filtered") else {}),
        "cut off": endings.total() - endings["stop"],
        "prompt tokens": sum((length or 0) * rows for length, rows in prompts.items()),
        "new tokens": sum((length or 0) * rows for length, rows in replies.items()),
    }
    charts = {
        "Rows by reply tokens": _histogram(replies),
        "Rows by prompt tokens": _histogram(prompts),
        "Seconds in each stage": _stage_seconds(output, manifest),
        "Errors by cause": dict[str, float](causes.most_common(30)),
    }
    return Overview(output, manifest, Scores.load(output), counts, causes, charts)


def _histogram(rows_by_length: Counter[int | None]) -> dict[str, float]:
    if not (lengths := [length for length in rows_by_length if length is not None]):
        return {}
    width = math.ceil((max(lengths) - min(lengths) + 1) / _BINS)
    return {
        f"{start:,}" + (f" to {start + width - 1:,}" if width > 1 else ""): sum(
            rows_by_length[length] for length in lengths if start <= length < start + width
        )
        for start in range(min(lengths), max(lengths) + 1, width)
    }


def _stage_seconds(output: Output, manifest: Manifest) -> dict[str, float]:
    """Of the last run that generated anything."""
    seconds = manifest.timings.get("stages", {})
    earlier = [name for name in output.listing("runs") if re.fullmatch(rf"{RUN_ID}\.json", name)]
    while "generate" not in seconds and earlier:
        seconds = json.loads(output.read(f"runs/{earlier.pop()}") or "{}").get("timings", {}).get("stages", {})
    return {stage: seconds[stage] for stage in STAGES if stage in seconds}
