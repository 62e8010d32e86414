"""The work that every contender gets: a JSONL file of questions on images."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pypdfium2
from PIL import Image
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Paragraph, SimpleDocTemplate, Spacer, Table

EXAMPLES = Path(__file__).parent.parent / "examples" / "photos"
SMOLVLM, GRANITE = "HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"
QUESTIONS = [
    "What is the main subject?",
    "What is the main colour?",
    "Is there a person in it?",
    "Was it taken indoors or outdoors?",
    "Is there any text in it?",
    "Is it bright or dark?",
]
SENTENCES = [
    "The north field was cut in the first week of {month}.",
    "Rain kept the carts off the lower road for {n} days.",
    "A second store was opened, with room for {n} crates.",
    "Prices rose in {month} and fell again before the fair.",
    "The mill took {n} sacks more than it had ordered.",
    "Repairs to the old wall were put off until {month}.",
]


@dataclass(frozen=True)
class Workload:
    name: str
    rows: Path
    model: str
    processor: dict[str, bool]
    max_new_tokens: int
    batch_sizes: list[int]  # that the baseline tries
    gflop_per_new_token: float  # twice the language model's weights, with its output layer


def build(name: str, folder: Path, photos: Path | None, documents: Path | None = None) -> Workload:
    """Of the `documents`, each PDF of one page is for `pages`, and each other file for `scans`."""
    path, one_tile = folder / f"{name}.jsonl", {"do_image_splitting": False}
    if name in ("pages", "scans"):
        files = sorted(documents.iterdir()) if documents else _documents(folder)
        chosen = [file for file in files if (file.suffix == ".pdf") == (name == "pages")]
        _write(path, [(file, "Convert this page to docling.") for file in chosen])
        return Workload(name, path, GRANITE, {}, 2048, [len(chosen), 1], 0.33)
    images = sorted(photos.iterdir()) if photos else _cut_outs(folder)
    if name == "captions":
        asks = ["Describe this photo in one sentence.", "Describe this photo in detail."]
        _write(path, [(image, asks[number % 2]) for number, image in enumerate(images)])
        return Workload(name, path, SMOLVLM, one_tile, 96, [32, 16], 0.27)
    _write(path, [(image, question) for question in QUESTIONS for image in images[:4]])
    return Workload(name, path, SMOLVLM, one_tile, 16, [24, 6, 1], 0.27)


def _write(path: Path, rows: list[tuple[Path, str]]) -> None:
    """A peer reads no PDF, so it is given the page as `pixels`, ready rendered."""
    with path.open("w") as lines:
        for number, (image, ask) in enumerate(rows):
            pixels = image = image.absolute()
            if image.suffix == ".pdf":
                rendered(image).save(pixels := path.with_name(f"{path.stem}-{number}.png"))
            row = {"id": f"{number:04}", "image": str(image), "question": ask, "pixels": str(pixels)}
            print(json.dumps(row), file=lines)


def _cut_outs(folder: Path) -> list[Path]:
    """32 distinct images from the example photos."""
    rng, sources, paths = random.Random(0), sorted(EXAMPLES.iterdir()), []
    for number in range(32):
        photo = Image.open(sources[number % len(sources)])
        left, top = (rng.randrange(side // 4) for side in photo.size)
        paths.append(folder / f"photo-{number:02}.jpg")
        photo.crop((left, top, left + photo.width * 3 // 4, top + photo.height * 3 // 4)).save(paths[-1], quality=90)
    return paths


def _documents(folder: Path) -> list[Path]:
    """A short page and a longer one with a table, each as a PDF and as a PNG."""
    rng, styles, paths = random.Random(0), getSampleStyleSheet(), []
    for title, paragraphs, table_rows in (("Summary", 1, 0), ("Stores", 4, 4)):
        story = [Paragraph(title, styles["Heading1"])]
        for _ in range(paragraphs):
            months = ["March", "June", "August", "October"]
            words = (s.format(month=rng.choice(months), n=rng.randint(2, 90)) for s in rng.sample(SENTENCES, 3))
            story += [Paragraph(" ".join(words), styles["BodyText"]), Spacer(1, 14)]
        if table_rows:
            cells = [[f"Lot {row + 1}", rng.randint(10, 999), rng.randint(10, 999)] for row in range(table_rows)]
            grid = [("GRID", (0, 0), (-1, -1), 0.7, "black")]
            story.append(Table([["Lot", "Sown", "Sold"], *cells], colWidths=120, style=grid))
        paths += [folder / f"{title}.pdf", folder / f"{title}.png"]
        SimpleDocTemplate(str(paths[-2])).build(story)
        rendered(paths[-2]).save(paths[-1])
    return paths


def rendered(pdf: Path) -> Image.Image:
    """Its first page, at panscan's default resolution."""
    return pypdfium2.PdfDocument(pdf)[0].render(scale=2).to_pil()
