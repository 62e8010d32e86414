"""The openai engine beside Ray Data LLM's HTTP processor, against a mock that answers each request in one second.

The rate is taken at the mock, from its first row to its last answer, so start-up is left out for both.
"""

import argparse
import asyncio
import base64
import json
import tempfile
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any

from aiohttp import web

from benchmarks.feed import write_photos
from pipeline import Config, run
from pipeline.execute.ray import cluster

ANSWER = {"choices": [{"message": {"role": "assistant", "content": "A photo."}, "finish_reason": "stop"}]}


class Mock:
    def __init__(self) -> None:
        self.arrivals: list[float] = []
        app, loop = web.Application(client_max_size=2**24), asyncio.new_event_loop()
        app.router.add_post("/v1/chat/completions", self._answer)
        loop.run_until_complete((runner := web.AppRunner(app)).setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _answer(self, request: web.Request) -> web.Response:
        if b"image_url" in await request.read():
            self.arrivals.append(time.perf_counter())
        await asyncio.sleep(1)
        return web.json_response(ANSWER)

    def take_rate(self, rows: int) -> float:
        arrivals, self.arrivals = self.arrivals, []
        assert len(arrivals) == rows
        return rows / (max(arrivals) + 1 - min(arrivals))


def with_panscan(photos: Path, url: str, output: str, concurrency: int) -> None:
    config = {
        "input": {"path": str(photos)},
        "prompt": {"user": "Describe it."},
        "model": {"name": "mock", "engine": "openai", "base_url": url},
        "output": {"path": output},
        "resources": {"concurrency": concurrency, "executor": "ray"},
    }
    assert not run(Config.model_validate(config)).failed


def with_ray_data_llm(photos: Path, url: str, output: str, concurrency: int) -> None:
    """It awaits the rows of a batch one after another, so each batch is one row. A task has four batches in flight."""

    def request(row: dict[str, Any]) -> dict[str, Any]:
        uri = "data:image/jpeg;base64," + base64.b64encode(Path(row["path"]).read_bytes()).decode()
        content = [{"type": "image_url", "image_url": {"url": uri}}, {"type": "text", "text": "Describe it."}]
        return {"payload": {"model": "mock", "messages": [{"role": "user", "content": content}]}}

    with cluster.connected():
        import ray.data
        from ray.data.llm import HttpRequestProcessorConfig, build_processor

        ray.data.DataContext.get_current().enable_progress_bars = False
        config = HttpRequestProcessorConfig(url=f"{url}/chat/completions", batch_size=1, concurrency=1)
        processor = build_processor(config, request, lambda row: {"reply": json.dumps(row["http_response"])})
        (stage,) = processor.stages.values()
        tasks = concurrency // 4
        pool = ray.data.ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=2 * tasks)
        stage.map_batches_kwargs.pop("concurrency", None)
        stage.map_batches_kwargs.update(compute=pool, max_concurrency=tasks, num_cpus=0)
        rows = [{"path": str(path)} for path in sorted(photos.iterdir())]
        processor(ray.data.from_items(rows, override_num_blocks=tasks)).write_parquet(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1920)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    mock, contenders = Mock(), {"panscan": with_panscan, "ray.data.llm": with_ray_data_llm}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder:
        write_photos(photos := Path(folder, "photos"), arguments.rows)
        for number in range(arguments.rounds):
            for name, contender in contenders.items():
                contender(photos, mock.url, f"{folder}/{name}-{number}", arguments.concurrency)
                rates[name].append(mock.take_rate(arguments.rows))
    for name, values in rates.items():
        print(
            f"{name}: {median(values):.1f} rows/s ({min(values):.1f} to {max(values):.1f}), "
            f"{median(values) / arguments.concurrency:.0%} of what the concurrency allows"
        )


if __name__ == "__main__":
    main()
