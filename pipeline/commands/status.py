"""`panscan status`: how a job is going, from its folder alone."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import typer

from pipeline.commands.arguments import AsJson, OutputPaths
from pipeline.store import schema
from pipeline.store.lock import holder_of
from pipeline.store.manifest import Manifest
from pipeline.store.output import Folder, Output
from pipeline.store.several import Several, missing_parts, open_outputs
from pipeline.terminal import put, put_json

_COUNTS = ("rows", "done", "failed", "filtered")
_WORST_FIRST = ("dead", "failed", "interrupted", "running", "waiting", "incomplete", "finished")
_CAUSES = 5
Found = dict[str, Any]


def status(outputs: OutputPaths, as_json: AsJson = False) -> None:
    """Say whether a job is running, and how far it is."""
    only = Output(outputs[0])  # a first run has no run.json while it plans
    found = status_of(only if len(outputs) == 1 and holder_of(only) else open_outputs(*outputs))
    if as_json:
        put_json(found)
    else:
        _put_status(found, "")
    raise typer.Exit(0 if found["state"] in ("running", "finished") else 1)


def status_of(output: Output) -> Found:
    if isinstance(output, Several):
        parts = {str(one): status_of(one) for one in output.outputs}
        missing = missing_parts(output)
        states = [*(part["state"] for part in parts.values()), *["incomplete"] * bool(missing)]
        whole = _summed(list(parts.values())) | {"state": min(states, key=_WORST_FIRST.index), "phase": missing or ""}
        return _completed(output, whole | {"parts": parts})
    claim, manifest = holder_of(output), Manifest.load(output)
    state = "running" if claim else "waiting" if not manifest else manifest.status.replace("running", "dead")
    found: Found = {"state": state}
    if claim:
        found |= {"host": claim.host, "pid": claim.pid, "seconds_since_report": round(time.time() - claim.renewed)}
    if manifest and manifest.steps:
        steps = {name: status_of(Output(f"{output.address}/{name}")) for name in manifest.steps}
        counts = _recorded(manifest) if state == "finished" else _slowest(list(steps.values()))
        return _completed(output, counts | found | {"steps": steps})
    if claim and claim.live and not (manifest and manifest.status == "finished" and _is_complete(claim.live)):
        return _completed(output, claim.live | found)
    if not manifest:
        return _completed(output, dict.fromkeys(_COUNTS, 0) | {"all_counted": False, "phase": "starting"} | found)
    counts = _recorded(manifest) | ({} if manifest.status == "finished" else _committed(output))
    return _completed(output, counts | found)


def _is_complete(found: Found) -> bool:
    return found["rows"] <= found["done"] + found["failed"] + found["filtered"]


def _recorded(manifest: Manifest) -> Found:
    counts = {name: manifest.counts.get(name, 0) for name in _COUNTS}
    return counts | {"errors": manifest.errors, "all_counted": not manifest.counts.get("uncounted_shards")}


def _committed(output: Output) -> Found:
    """From the parts themselves, since a killed run has recorded nothing since its start."""

    def rows_in(part: str) -> int:
        with suppress(FileNotFoundError), output.parquet(part) as file:
            return file.metadata.num_rows
        return 0

    def count(folder: Folder) -> int:
        with ThreadPoolExecutor(16) as threads:
            return sum(threads.map(rows_in, output.parts(folder)))

    causes = Counter[str]()
    with suppress(FileNotFoundError):  # a run that has just started is removing them
        causes.update(f"{row['stage']}: {row['error']}" for row in output.rows("errors", ["stage", "error"]))
    return dict(zip(_COUNTS[1:], map(count, schema.OUTCOMES), strict=True)) | {"errors": causes}


def _summed(parts: list[Found]) -> Found:
    return {name: sum(part[name] for part in parts) for name in _COUNTS} | {
        "rows_per_second": sum(part["rows_per_second"] or 0 for part in parts) or None,
        "all_counted": all(part["all_counted"] for part in parts),
        "errors": sum((Counter(part["errors"]) for part in parts), Counter()),
    }


def _slowest(steps: list[Found]) -> Found:
    """The counts of the step that has ended the fewest rows."""
    step = min(reversed(steps), key=lambda one: one["done"] + one["failed"] + one["filtered"])
    own = {name: step[name] for name in (*_COUNTS[1:], "rows_per_second", "phase")}
    return _summed(steps) | own | {"rows": max(one["rows"] for one in steps), "all_counted": steps[0]["all_counted"]}


def _completed(output: Output, found: Found) -> Found:
    found = {"output": str(output), "phase": "", "rows_per_second": None} | found
    left, rate = max(0, found["rows"] - found["done"] - found["failed"] - found["filtered"]), found["rows_per_second"]
    errors = dict(Counter[str](found.get("errors")).most_common(_CAUSES))
    return found | {"left": left, "seconds_left": round(left / rate) if rate else None, "errors": errors}


def _put_status(found: Found, indent: str) -> None:
    where = f" on {found['host']} (process {found['pid']})" if "host" in found else ""
    advice = "; running it again does the rest" if found["state"] in _WORST_FIRST[:3] else ""
    put(
        f"{indent}{found['output']}: {found['state']}{where}{advice}"
        + (f", {found['phase']}" if found["phase"] else "")
    )
    over = "" if found["all_counted"] else "at least "
    counts = [
        f"{found[name]:,} {name.replace('filtered', 'skipped')}"
        for name in _COUNTS[1:]
        if found[name] or name != "filtered"
    ]
    put(f"{indent}  Of {over}{found['rows']:,} row(s): {', '.join(counts)}, {over}{found['left']:,} left.")
    if found["seconds_left"] is not None:
        put(
            f"{indent}  {found['rows_per_second']:,.2f} rows/s, {over}{timedelta(seconds=found['seconds_left'])} to go."
        )
    for cause, count in found["errors"].items():
        put(f"{indent}  {count:,} {cause}")
    for part in (found.get("steps") or found.get("parts") or {}).values():
        _put_status(part, indent + "  ")
