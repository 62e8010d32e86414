"""One text file for each image, under the image's own name, as diffusion trainers read them."""

import os
from collections.abc import Iterator
from typing import Any

from pipeline.export.caption_text import COLUMNS, Captions
from pipeline.export.chats import without_examples
from pipeline.export.destination import Destination, Piece, file_name
from pipeline.sources.formats import IMAGE_ENDINGS
from pipeline.store.id_index import key_of, keys_of, merged, repeats
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from stages.io.address import is_web


def export_txt(output: Output, destination: Destination) -> str:
    manifest = Manifest.require(output)
    captions, former = Captions(destination.template, manifest), Captions(destination.template, manifest)
    outdated = ((row["id"], f"{former(row)}\n") for row in output.rows("replaced", COLUMNS))
    written = f"{destination.write_folder(_pieces(output, destination, captions), outdated):,} caption(s)"
    destination.notes += captions.notes()
    captions.check(written)
    return written


def _pieces(output: Output, destination: Destination, captions: Captions) -> Iterator[Piece]:
    manifest = Manifest.require(output)
    root: str | None = None  # the folder that all the image files share

    def files() -> Iterator[str]:
        nonlocal root
        for path in filter(None, (_image_file(row, manifest) for row in output.rows("data", ["messages", "steps"]))):
            root = os.path.commonprefix([path if root is None else root, path])
            yield path

    in_several_rows = set(repeats(merged([keys_of(files())])).tolist())
    start = (root or "").rfind("/") + 1
    for row in output.rows("data", [*COLUMNS, "messages"]):
        name, path, beside = row["id"], _image_file(row, manifest), None
        if path and key_of(path).rstrip(b"\0") not in in_several_rows:
            beside = destination.name_of(path) if ".zip/" not in path.lower() else None
            name = beside or (name if path.endswith(f"/{name}") else path[start:])
        stem, _, ending = name.rpartition(".")
        stem = stem if stem and ending.lower() in IMAGE_ENDINGS else name
        if (text := captions(row)) is not None:
            is_plain = beside and ".." not in stem.split("/")  # then it has the image's own name, whatever that holds
            yield Piece(f"{stem}.txt" if is_plain else file_name(stem, ".txt"), row["id"], 0, text + "\n")


def _image_file(row: dict[str, Any], manifest: Manifest) -> str | None:
    row = without_examples(row, manifest)
    images = [part["image"] for turn in row["messages"] for part in turn["content"] if part["type"] == "image"]
    return images[0] if len(images) == 1 and not is_web(images[0]) and not images[0].startswith("sha256:") else None
