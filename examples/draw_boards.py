"""Draws wide price boards with small text, and writes a question and its answer for each."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

GOODS = "apples bread butter candles carrots cheese coffee honey lemons milk onions pepper rice salt soap tea"
PAPERS = ["#fdf6e3", "#e8f1fa", "#eef7ea", "#ffffff"]
WIDTH, HEIGHT = 1536, 512


def draw_board(rng: random.Random, text_size: int) -> tuple[Image.Image, dict[str, int]]:
    prices = {name: rng.randint(100, 999) for name in rng.sample(GOODS.split(), 6)}
    board = Image.new("RGB", (WIDTH, HEIGHT), rng.choice(PAPERS))
    draw = ImageDraw.Draw(board)
    draw.rectangle((6, 6, WIDTH - 7, HEIGHT - 7), outline="#444", width=4)
    draw.text((WIDTH / 2, 70), "PRICES", "#222", ImageFont.load_default(56), anchor="mm")
    for place, (name, price) in enumerate(prices.items()):
        at = (place % 3 * WIDTH / 3 + rng.randint(80, 220), 200 + place // 3 * 150)
        draw.text(at, f"{name.title()}: {price}", "#111", ImageFont.load_default(text_size))
    return board, prices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with (arguments.folder / "metadata.jsonl").open("w") as metadata:
        for number in range(arguments.count):
            board, prices = draw_board(rng, text_size := (16, 24)[number % 2])
            name, asked = f"board-{number:02}", rng.choice(list(prices))
            board.save(arguments.folder / f"{name}.png")
            row = {"id": name, "file_name": f"{name}.png", "question": f"What is the price of {asked}?"}
            print(json.dumps(row | {"answer": prices[asked], "text_size": text_size}), file=metadata)


if __name__ == "__main__":
    main()
