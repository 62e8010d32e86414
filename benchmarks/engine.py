"""The engine alone beside tuned transformers: Gemma 3 4B's shape, random weights, set reply lengths, no Ray."""

import argparse
import asyncio
import gc
import random
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import mean, median
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.gemma_shape import gemma_4b
from stages.engines.options import EngineOptions, GenerationOptions, ModelOptions
from stages.engines.request import Request
from stages.engines.transformers import tiles
from stages.engines.transformers.engine import Engine
from stages.engines.transformers.loading import choose_dtype
from stages.engines.transformers.preprocess import Preprocess
from stages.meter import Meter
from stages.record import Picture, Record

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_requests(config: Any, processor: Any, count: int) -> list[Request]:
    """One distinct image each, and reply lengths with a long tail: a median of 100 tokens, and at most 512."""
    preprocess = Preprocess(
        processor, config, processor.boi_token, ModelOptions(name="-"), GenerationOptions(), Meter()
    )
    rng, noise, requests = random.Random(0), np.random.default_rng(0), []
    for number in map(str, range(count)):
        image = Image.fromarray(noise.integers(0, 256, (48, 64, 3), dtype=np.uint8))
        prompt = f"<bos><start_of_turn>user\n{processor.boi_token}describe this photo<end_of_turn>\n"
        preprocess(record := Record(number, prompt=prompt, images=[Picture(sha256=number, pixels=image)]))
        length = min(512, 1 + int(rng.lognormvariate(np.log(100), 0.8)))
        requests.append(
            replace(record.request, options=GenerationOptions(max_new_tokens=length, stop_on_repetition=False))
        )
    return requests


def build_model(config: Any) -> Any:
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForImageTextToText.from_config(
            config, dtype=choose_dtype("auto", DEVICE, "gemma3")
        )
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.02)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # with no stop token
    return model.eval()


def timed(work: Callable[[], Any]) -> tuple[float, float | None]:
    """Seconds, and the share of them in which a kernel ran, by nvidia-smi."""
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=200"]
    watcher = subprocess.Popen(query, stdout=subprocess.PIPE, text=True) if DEVICE.type == "cuda" else None
    start = time.perf_counter()
    try:
        work()
        seconds = time.perf_counter() - start
    finally:
        if watcher:
            watcher.terminate()
    return seconds, mean(map(int, watcher.communicate()[0].split())) / 100 if watcher else None


def run_engine(config: Any, tokenizer: Any, requests: list[Request]) -> tuple[float, float | None]:
    engine = Engine(build_model(config), tokenizer, EngineOptions(), meter := Meter())

    async def answer_all() -> None:
        replies = await asyncio.gather(*map(engine.generate, requests))
        assert [len(reply.completion_token_ids) for reply in replies] == [r.options.max_new_tokens for r in requests]

    try:
        return timed(lambda: asyncio.run(answer_all()))
    finally:
        engine.close()
        print(meter.take())


def run_baseline(config: Any, requests: list[Request], size: int) -> tuple[float, float | None]:
    """The prompts are equally long, so nothing is padded. A batch runs until its longest reply ends."""
    model = build_model(config)

    def answer_all() -> None:
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            rows = [tiles.model_inputs(request, DEVICE) for request in batch]
            inputs = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
            inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            longest = max(request.options.max_new_tokens for request in batch)
            with torch.inference_mode():
                model.generate(**inputs, max_new_tokens=longest, do_sample=False, use_cache=True).cpu()

    try:
        return timed(answer_all)
    except torch.OutOfMemoryError:
        return float("inf"), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 128, 256], help="that the baseline tries")
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the benchmark on a CPU")
    arguments = parser.parse_args()
    config, processor = gemma_4b(arguments.tiny)
    requests = make_requests(config, processor, arguments.rows)
    processor.tokenizer.eos_token = None

    def fresh(run: Callable[..., tuple[float, float | None]], *more: Any) -> tuple[float, float | None]:
        gc.collect()
        torch.cuda.empty_cache()
        return run(config, *more)

    trials = {size: fresh(run_baseline, requests, size) for size in arguments.batches}
    size = min(trials, key=lambda size: trials[size][0])
    ours, theirs = [], [trials[size]]
    for number in range(arguments.rounds):
        theirs += [fresh(run_baseline, requests, size)] if number else []
        ours.append(fresh(run_engine, processor.tokenizer, requests))
    for name, runs in (("panscan", ours), (f"transformers, batch {size}", theirs)):
        seconds = median(seconds for seconds, _ in runs)
        busy = f", GPU busy {median(share for _, share in runs):.0%}" if DEVICE.type == "cuda" else ""
        print(f"{name}: {seconds:.1f} s, {seconds / median(s for s, _ in ours):.2f} times panscan's{busy}")


if __name__ == "__main__":
    main()
