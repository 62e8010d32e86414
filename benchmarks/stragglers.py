"""The rate of a job on Ray when a few URLs hang, or a few of a server's replies are slow, beside its clean rate.

The servers set the pace, and the rate is that of finished rows, between two progress lines of a job in full swing.
"""

import argparse
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from tests.support.chat_server import PATH, says
from tests.support.jobs.echo import write_jsonl
from tests.support.models.chats import encoded, picture
from tests.support.processes import Watched
from tests.support.servers import Handler, serving

_ENDED = re.compile(r"([\d,]+)/[\d,]+ rows.*rows/s")
_ROWS = 40_000


def rate(kind: str, share: float, warm_up: int, seconds: int, more: list[str]) -> float:
    draws, png = random.Random(0), encoded(picture(0))

    def image(handler: Handler) -> None:
        time.sleep(3600 if int(handler.path[1:]) in hanging else 0.3)
        handler.reply(200, png)

    def reply(handler: Handler) -> None:
        time.sleep(20 if draws.random() < share else 0.5)
        says()(handler)

    hanging = {number for number in range(_ROWS) if draws.random() < share}
    with serving() as server, tempfile.TemporaryDirectory() as folder:
        server.block_on_close = False
        server.routes = {f"/{number}": image for number in range(_ROWS)} | {PATH: reply}
        rows = [{"question": "q", "image": f"{server.url}/{n}" if kind == "urls" else None} for n in range(_ROWS)]
        Path(folder, "config.json").write_text("{}")
        job = [f"input.path={write_jsonl(Path(folder, 'rows.jsonl'), rows)}", f"output.path={folder}/out", *more]
        job += [f"model.name={folder}", "resources.executor=ray"]
        if kind == "replies":
            job += ["model.engine=openai", f"model.base_url={server.url}/v1", "resources.requests_per_minute=3120"]
        with Watched([sys.executable, "-m", "benchmarks.scale" if kind == "urls" else "pipeline", "run", *job]) as run:
            points = []
            for lines in (warm_up // 10, (warm_up + seconds) // 10):
                run.until(lambda lines=lines: len(_ENDED.findall(run.stderr)) > lines, seconds=900)
                points.append((time.monotonic(), int(_ENDED.findall(run.stderr)[lines].replace(",", ""))))
            run.process.terminate()
            run.wait()
    (start, before), (end, after) = points
    return (after - before) / (end - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["urls", "replies"])
    parser.add_argument("--warm-up", type=int, default=50, help="in seconds: longer than a slow row takes to end")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("settings", nargs="*", help="more of the job's, such as fetch.timeout=10")
    arguments = parser.parse_intermixed_args()
    clean = rate(arguments.kind, 0, 0, 30, arguments.settings)
    share = 0.03 if arguments.kind == "urls" else 0.02
    slow = rate(arguments.kind, share, arguments.warm_up, arguments.seconds, arguments.settings)
    print(f"{arguments.kind}: {clean:.1f} rows/s clean, and {slow:.1f} ({slow / clean:.0%}) with {share:.0%} slow")


if __name__ == "__main__":
    main()
