"""Three questions on each photo as three steps, beside the same three as rows. Also a `Session`'s second call."""

import json
import tempfile
import time
from pathlib import Path

import panscan
from tests.support.jobs.echo import write_jsonl
from tests.support.models.chats import PHOTOS
from tests.support.models.families import SMOLVLM

QUESTIONS = ["What is the main subject?", "Is this indoors or outdoors?", "What is the main colour?"]
MODEL = {"name": SMOLVLM, "processor": {"do_image_splitting": False}}


def seconds_of(output: Path, record: str, **sections: object) -> float:
    """After start-up."""
    panscan.run(
        panscan.Config(model=MODEL, generation={"max_new_tokens": 16}, output={"path": str(output)}, **sections)
    )
    return json.loads((output / record).read_text())["bottleneck"]["working_seconds"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        rows = [{"image": str(photo), "question": text} for photo in sorted(PHOTOS.iterdir()) for text in QUESTIONS]
        path = write_jsonl((folder := Path(name)) / "rows.jsonl", rows)
        steps = [{"name": f"q{n}", "prompt": {"user": text}} for n, text in enumerate(QUESTIONS)]
        for round_ in range(3):
            as_rows = seconds_of(folder / f"rows-{round_}", "run.json", input={"path": str(path)})
            as_steps = seconds_of(folder / f"steps-{round_}", "q0/run.json", input={"path": str(PHOTOS)}, steps=steps)
            print(f"As rows {as_rows:.1f} s, as steps {as_steps:.1f} s: {as_steps / as_rows:.2f} times", flush=True)
    with panscan.Session(MODEL, generation={"max_new_tokens": 1}) as model:
        for text in QUESTIONS:
            start = time.perf_counter()
            model.apply([{"question": text}])
            print(f"A call with one row of text, and one new token: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
