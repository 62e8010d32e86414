"""One timed run of a peer. It imports nothing of panscan's, so that it runs under the peer's own Python."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

Generate = Callable[[list[dict[str, Any]], int], list[list[int]]]


def chat(row: dict[str, Any], image_part: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image_part, {"type": "text", "text": row["question"]}]}]


def opened(row: dict[str, Any]) -> Image.Image:
    return (Image.open(row["pixels"]) if isinstance(row["pixels"], str) else row["pixels"]).convert("RGB")


def tuned_transformers(task: dict[str, Any]) -> Generate:
    """float32, the cache on, left-padded."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(task["model"])
    processor.tokenizer.padding_side = "left"
    model = AutoModelForImageTextToText.from_pretrained(task["model"], dtype=torch.float32).eval()
    stop = processor.tokenizer.eos_token_id

    def generate(rows: list[dict[str, Any]], max_new_tokens: int) -> list[list[int]]:
        replies = []
        for start in range(0, len(rows), task["batch"]):
            batch = rows[start : start + task["batch"]]
            inputs = processor.apply_chat_template(
                [chat(row, {"type": "image", "image": opened(row)}) for row in batch],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs={"padding": True, **task["processor"]},
            )
            with torch.inference_mode():
                ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, use_cache=True)
            for reply in ids[:, inputs["input_ids"].shape[1] :].tolist():
                replies.append(reply[: reply.index(stop) + 1] if stop in reply else reply)
        return replies

    return generate


def vllm(task: dict[str, Any]) -> Generate:
    """With its prefix and image caches on, as they are by default."""
    from transformers import AutoProcessor
    from vllm import LLM, SamplingParams

    processor = AutoProcessor.from_pretrained(task["model"])
    engine = LLM(
        task["model"],
        dtype="float32",
        enforce_eager=True,
        skip_mm_profiling=True,
        max_model_len=4096,
        limit_mm_per_prompt={"image": 1},
        mm_processor_kwargs=task["processor"],
    )

    def generate(rows: list[dict[str, Any]], max_new_tokens: int) -> list[list[int]]:
        prompts = [
            {
                "prompt": processor.apply_chat_template(chat(row, {"type": "image"}), add_generation_prompt=True),
                "multi_modal_data": {"image": opened(row)},
            }
            for row in rows
        ]
        results = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=max_new_tokens), use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate


def main() -> None:
    task = json.loads(sys.argv[1])
    rows = [json.loads(line) for line in Path(task["rows"]).read_text().splitlines()]
    generate = {"transformers": tuned_transformers, "vllm": vllm}[task["peer"]](task)
    generate([{"pixels": Image.new("RGB", (2048, 64), "teal"), "question": "Warm up."}], 2)  # counted as start-up
    start = time.perf_counter()
    replies = generate(rows, task["max_new_tokens"])
    result = {
        "seconds": time.perf_counter() - start,
        "tokens": dict(zip((r["id"] for r in rows), replies, strict=True)),
    }
    Path(task["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
