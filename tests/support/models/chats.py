"""Images and chats made from a seed."""

import io
import random

import numpy as np
from PIL import Image

from tests.support.paths import ROOT

CORPUS = (
    "the a of and here is are some original image crops to help you see better what this that red green blue cat "
    "dog photo describe compare count table page user model assistant system first second left right"
)
WORDS = CORPUS.split()
PHOTOS = ROOT / "examples" / "photos"


def picture(seed, size=(80, 60)):
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BILINEAR)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def text(words):
    return {"type": "text", "text": words}


def image(pixels):
    return {"type": "image", "image": pixels}


def turn(role, *parts):
    return {"role": role, "content": [text(part) if isinstance(part, str) else part for part in parts]}


def generated_chats(count, seed=0):
    """Chats with 0 to 3 images, of one or more turns and of very different lengths."""
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(WORDS, k=rng.choice([1, 3, 8, 40, 150])))

    def pixels():
        return picture(rng.randrange(6), rng.choice([(80, 60), (61, 190), (300, 70)]))

    chats = []
    for number in range(count):
        users = [[sentence()] for _ in range(rng.choice([1, 1, 2, 3]))]
        for _ in range(number % 4):
            parts = rng.choice(users)
            parts.insert(rng.randint(0, len(parts)), image(pixels()))
        chat = [turn("system", sentence())] if rng.random() < 0.3 else []
        for parts in users:
            chat += [turn("user", *parts), turn("assistant", sentence())]
        chats.append(chat if rng.random() < 0.25 else chat[:-1])
    return chats


def as_row(chat):
    """The chat as a dataset would hold it, with each image as PNG bytes."""
    return {
        "messages": [
            turn(t["role"], *(image(encoded(p["image"])) if p["type"] == "image" else p for p in t["content"]))
            for t in chat
        ]
    }
