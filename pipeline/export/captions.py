"""One text file for each image, under the image's own name, as diffusion trainers read them."""

import os
from collections.abc import Iterator
from typing import Any

from pipeline.export.destination import Destination, Piece, file_name
from pipeline.sources.formats import IMAGE_ENDINGS
from pipeline.store.id_index import key_of, keys_of, merged, repeats
from pipeline.store.output import Output
from stages.io.address import is_web


def export_txt(output: Output, destination: Destination) -> str:
    outdated = ((row["id"], row["response"] + "\n") for row in output.rows("replaced", ["id", "response"]))
    return f"{destination.write_folder(_pieces(output), outdated):,} caption(s)"


def _pieces(output: Output) -> Iterator[Piece]:
    root: str | None = None  # the folder that all the image files share

    def files() -> Iterator[str]:
        nonlocal root
        for path in filter(None, map(_image_file, output.rows("data", ["messages"]))):
            root = os.path.commonprefix([path if root is None else root, path])
            yield path

    in_several_rows = set(repeats(merged([keys_of(files())])).tolist())
    start = (root or "").rfind("/") + 1
    for row in output.rows("data", ["id", "messages", "response"]):
        name, path = row["id"], _image_file(row)
        if path and not path.endswith(f"/{name}") and key_of(path).rstrip(b"\0") not in in_several_rows:
            name = path[start:]
        stem, _, ending = name.rpartition(".")
        yield Piece(
            file_name(stem if stem and ending.lower() in IMAGE_ENDINGS else name, ".txt"),
            row["id"],
            0,
            row["response"] + "\n",
        )


def _image_file(row: dict[str, Any]) -> str | None:
    images = [part["image"] for turn in row["messages"] for part in turn["content"] if part["type"] == "image"]
    return images[0] if len(images) == 1 and not is_web(images[0]) and not images[0].startswith("sha256:") else None
