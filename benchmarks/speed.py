"""panscan beside tuned transformers and vLLM, in turn, on the same work."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.timed import timed_run
from benchmarks.workloads import Workload
from pipeline import Config

# Twice the weights that each passes through, and the vision tower's attention. Both models have these shapes.
GFLOP_PER_TILE, GFLOP_PER_PROMPT_TOKEN = 214, 0.21
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}


@dataclass(frozen=True)
class Measured:
    seconds: float
    startup: float
    tokens: dict[str, list[int]]


def run_panscan(work: Workload, folder: Path) -> tuple[Measured, float]:
    """Also returns the GFLOP that cannot be avoided."""
    output = Path(tempfile.mkdtemp(dir=folder), "out")
    config = Config.model_validate(
        {
            "input": {"path": str(work.rows)},
            "model": {"name": work.model, "processor": work.processor, "dtype": "float32"},
            "generation": {"max_new_tokens": work.max_new_tokens, "stop_on_repetition": False},
            "output": {"path": str(output), "token_ids": True},
            "resources": {"fetch_actors": 1, "cpu_actors": 1, "engine_actors": 1, "gpus_per_engine": 0},
        }
    )
    timing = timed_run(config)
    stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in timing.manifest["timings"]["stages"].items())
    counts = timing.manifest["counts"]
    drafts = f"{counts.get('accepted_tokens', 0)} of {counts.get('drafted_tokens', 0)} drafted tokens accepted"
    steps = f"{counts['completion_tokens']} tokens, {counts['decoded_rows']} rows in steps, {drafts}"
    print(f"{work.name}: panscan took {timing.seconds:.1f} s ({stages}; {steps})", file=sys.stderr)
    tokens = {row["id"]: row["completion_token_ids"] for row in pq.read_table(output / "data").to_pylist()}
    gflop = (
        counts["tiles_encoded"] * GFLOP_PER_TILE
        + (counts["prompt_tokens"] - counts["prompt_tokens_reused"]) * GFLOP_PER_PROMPT_TOKEN
        + counts["completion_tokens"] * work.gflop_per_new_token
    )
    return Measured(timing.seconds, timing.startup, tokens), gflop


def run_peer(peer: str, python: str, work: Workload, folder: Path, batch: int = 0) -> Measured:
    task = asdict(work) | {"rows": str(work.rows), "peer": peer, "batch": batch, "result": str(folder / "result.json")}
    command = [python, str(Path(__file__).with_name("peers.py")), json.dumps(task)]
    start = time.perf_counter()
    run = subprocess.run(command, env=os.environ | VLLM_ENVIRONMENT, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{peer} failed:\n{run.stdout[-3000:]}{run.stderr[-3000:]}")
    result = json.loads((folder / "result.json").read_text())
    print(f"{work.name}: {peer}{f' at batch {batch}' if batch else ''} took {result['seconds']:.1f} s", file=sys.stderr)
    return Measured(result["seconds"], time.perf_counter() - start - result["seconds"], result["tokens"])


def best_matrix_rate() -> float:
    """GFLOP/s on the vision tower's largest product, by the faster of torch's two CPU libraries."""
    import torch

    from stages.engines.transformers.kernels.cpu_kernels import pack

    rows, layers = torch.ones(1024, 768), [torch.nn.Linear(768, 3072) for _ in range(2)]
    times = []
    with torch.inference_mode():
        pack(layers[1])
        for layer in layers * 100:
            start = time.perf_counter()
            layer(rows)
            times.append(time.perf_counter() - start)
    return 2 * 1024 * 768 * 3072 / 1e9 / min(times)


def measure(work: Workload, folder: Path, rounds: int, vllm_python: str | None, sizes: list[int] | None) -> bool:
    """Prints the workload's lines of the table. Returns whether all tokens agreed."""
    trials = {
        batch: run_peer("transformers", sys.executable, work, folder, batch) for batch in sizes or work.batch_sizes
    }
    batch = min(trials, key=lambda size: trials[size].seconds)
    baseline = f"transformers, batch {batch}"
    runs: dict[str, list[Measured]] = {"panscan": [], baseline: [trials[batch]]}
    rates = []
    for number in range(rounds):
        if number:
            runs[baseline].append(run_peer("transformers", sys.executable, work, folder, batch))
        ours, gflop = run_panscan(work, folder)
        runs["panscan"].append(ours)
        rates.append(best_matrix_rate())
        if vllm_python:
            runs.setdefault("vLLM", []).append(run_peer("vllm", vllm_python, work, folder))
    expected, floor = trials[batch].tokens, gflop / max(rates)
    panscan = median(run.seconds for run in runs["panscan"])
    agreed = True
    for name, results in runs.items():
        times = [run.seconds for run in results]
        equal = sum(all(run.tokens[key] == ids for run in results) for key, ids in expected.items())
        agreed &= equal == len(expected)
        print(
            f"| {work.name} | {name} | {median(times):.1f} ({min(times):.1f} to {max(times):.1f}) "
            f"| {median(times) / panscan:.2f} | {floor / median(times):.0%} "
            f"| {median(run.startup for run in results):.0f} | {equal}/{len(expected)} |",
            flush=True,
        )
    lengths = sorted(map(len, expected.values()))
    about = f"floor {floor:.1f} s at {max(rates):.0f} GFLOP/s; replies of {lengths[0]} to {lengths[-1]} tokens"
    print(f"{work.name}: {about}", file=sys.stderr)
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["captions", "questions", "pages", "scans"]
    parser.add_argument("--work", nargs="+", default=names, choices=names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--batches", type=int, nargs="+", help="the sizes that the baseline tries, if its best is known"
    )
    parser.add_argument("--photos", type=Path, help="a folder of photos; by default, 32 cut-outs of the examples")
    parser.add_argument(
        "--documents", type=Path, help="a folder of one-page PDFs and of scans; by default, two of each"
    )
    parser.add_argument("--vllm-python", help="a Python that has vLLM")
    arguments = parser.parse_args()
    print("| Work | Runs on | Seconds: median (range) | Seconds ÷ panscan's ", end="")
    print("| Share of the floor | Start-up | Equal tokens |")
    print("|---|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        works = [workloads.build(work, Path(name), arguments.photos, arguments.documents) for work in arguments.work]
        agreed = [
            measure(work, Path(name), arguments.rounds, arguments.vllm_python, arguments.batches) for work in works
        ]
    sys.exit(0 if all(agreed) else "The tokens differ.")


if __name__ == "__main__":
    main()
