"""Runs every image-text architecture of transformers' beside `generate`, and writes the table in docs/models.md."""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

import transformers

from stages.core.errors import first_line
from tests.support import architectures
from tests.support.models.census import Outcome, examine
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "models.md"
PATHS = ["fast", "fallback", "refused", "not built", "WRONG"]


def outcome_of(model_type: str) -> Outcome:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        try:
            return examine(model_type, architectures.build(model_type, folder))
        except architectures.NotBuilt as reason:
            return Outcome("not built", str(reason))
        except Exception as error:
            traceback.print_exc(limit=-4)
            return Outcome("WRONG", f"{type(error).__name__}: {first_line(error)}")


def table(outcomes: dict[str, Outcome]) -> str:
    alike: defaultdict[Outcome, list[str]] = defaultdict(list)
    for model_type, outcome in outcomes.items():
        alike[outcome].append(f"`{model_type}`")
    counts = Counter(outcome.path for outcome in outcomes.values())
    totals = ", ".join(f"{counts[path]} {path}" for path in PATHS if counts[path])
    lines = [f"The {len(outcomes)} architectures of transformers {transformers.__version__}: {totals}.", ""]
    lines += ["| Path | What it has, or the reason | Model types |", "|---|---|---|"]
    for outcome in sorted(alike, key=lambda one: (PATHS.index(one.path), len(one.traits), one)):
        about = outcome.reason or ", ".join(outcome.traits) or "plain attention"
        lines.append(f"| {outcome.path} | {about[0].upper()}{about[1:]} | {', '.join(alike[outcome])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="only these, leaving the page as it is")
    parser.add_argument("--processes", type=int, default=min(8, os.cpu_count() or 1))
    arguments = parser.parse_args()
    names, outcomes = arguments.model_types or architectures.NAMES, {}
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        for name, outcome in zip(names, pool.map(outcome_of, names), strict=True):
            print(f"{name}: {outcome.path}", outcome.reason or ", ".join(outcome.traits), flush=True)
            outcomes[name] = outcome
    if wrong := [name for name, outcome in outcomes.items() if outcome.path == "WRONG"]:
        sys.exit(f"These differ from transformers, or fail: {', '.join(wrong)}")
    if not arguments.model_types:
        marked = r"(?s)(?<=<!-- census -->\n).*(?=\n<!-- end of census -->)"
        PAGE.write_text(re.sub(marked, lambda _: table(outcomes), PAGE.read_text()))


if __name__ == "__main__":
    main()
