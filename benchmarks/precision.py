"""What 8 and 16 bits gain in speed, and what they do to scores, beside float32 on the same rows."""

import argparse
import io
import json
import random
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from rapidfuzz.distance import Levenshtein

import pipeline
from benchmarks import workloads
from pipeline.results.evaluation.compare import compare
from pipeline.results.reading import Outputs, consistently, open_outputs
from stages.media.pages import pdf_page_text

MODES = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8"},
}
COLOURS = ["red", "green", "blue", "yellow", "orange", "purple"]
WORDS = ["harvest", "lantern", "meadow", "copper", "village", "thunder", "orchard", "compass"]


def questions(folder: Path) -> Iterator[dict[str, Any]]:
    """240, on 48 drawings, so that each answer is known. The print and the count are hard enough to be got wrong."""
    rng = random.Random(0)
    for number in range(48):
        (ink, paper), word, code = rng.sample(COLOURS, 2), rng.choice(WORDS), str(rng.randrange(10**4, 10**5))
        draw = ImageDraw.Draw(picture := Image.new("RGB", (512, 512), paper))
        for cell in (cells := rng.sample(range(12), rng.randint(1, 7))):
            draw.circle((70 + cell % 4 * 124, 70 + cell // 4 * 110), rng.randint(25, 45), fill=ink)
        draw.rectangle((0, 380, 512, 512), fill="white")
        draw.text((40, 400), word, fill="black", font_size=rng.randint(10, 30))
        draw.text((300, 450), code, fill="black", font_size=rng.randint(10, 30))
        picture.save(path := folder / f"drawing-{number}.png")
        answers = {
            "What colour are the circles?": ink,
            "What colour is the background behind the circles?": paper,
            "How many circles are there?": str(len(cells)),
            "What word is written in the image?": word,
            "What number is written in the image?": code,
        }
        for ask, answer in answers.items():
            yield {"image": str(path), "question": f"{ask} Give a very brief answer.", "answer": answer}


def pages(folder: Path, documents: Path | None) -> Iterator[dict[str, Any]]:
    for line in workloads.build("pages", folder, None, documents).rows.read_text().splitlines():
        row = json.loads(line)
        yield row | {"answer": pdf_page_text(io.BytesIO(Path(row["image"]).read_bytes()), None)}


def likeness(response: str, references: list[str]) -> float:
    """1 less the share of characters that differ from the text layer's, with no tags and no white space."""
    return Levenshtein.normalized_similarity(re.sub(r"<[^<>]*>|\s", "", response), re.sub(r"\s", "", references[0]))


def run(work: str, rows: Path, mode: str) -> tuple[Outputs, float]:
    name, processor, tokens, metric = {
        "questions": (workloads.SMOLVLM, {"do_image_splitting": False}, 12, "contains"),
        "pages": (workloads.GRANITE, {}, 2048, "benchmarks.precision:likeness"),
    }[work]
    folder = rows.with_name(f"{work}-{mode}")
    settings = {
        "input": {"path": str(rows)},
        "model": {"name": name, "processor": processor, **MODES[mode]},
        "generation": {"max_new_tokens": tokens},
        "evaluation": {"metrics": [metric], "reference": "answer"},
        "output": {"path": str(folder)},
        "resources": {"executor": "local"},
    }
    assert pipeline.run(pipeline.Config.model_validate(settings)).ok
    return open_outputs(str(folder)), json.loads((folder / "run.json").read_text())["timings"]["stages"]["generate"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", default=["int8", "bfloat16"], choices=list(MODES)[1:])
    parser.add_argument("--work", nargs="+", default=["questions", "pages"], choices=["questions", "pages"])
    parser.add_argument("--documents", type=Path, help="a folder of one-page PDFs with a text layer")
    arguments = parser.parse_args()
    print("| Work | Mode | Seconds: float32's, its own | Speed ÷ float32's | Score: float32's, its own ", end="")
    print("| Change (95% interval) |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        for work in arguments.work:
            rows = questions(Path(name)) if work == "questions" else pages(Path(name), arguments.documents)
            (path := Path(name, f"{work}-rows.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
            exact, before = run(work, path, "float32")
            for mode in arguments.modes:
                output, seconds = run(work, path, mode)
                (scores,) = consistently([exact, output], compare).metrics.values()
                print(
                    f"| {work} | {mode} | {before:.0f}, {seconds:.0f} | {before / seconds:.2f} "
                    f"| {scores.a:.3f}, {scores.b:.3f} | {scores.change.text('+')} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
