"""COCO's annotation JSON: a row for each image, with its annotations gathered."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from pipeline.inputs.options import InputOptions
from pipeline.inputs.readers.json_stream import Items
from pipeline.inputs.readers.text import encoding_note, fault_in, opened
from pipeline.inputs.row import File, Row
from stages.core.errors import RowError

_FIRST_KEY = re.compile(r'\{\s*"(info|licenses|images|annotations|categories|type)"')
_ADDRESS_KEYS = ("file_name", "coco_url")


def is_coco(file: File, start: str, options: InputOptions) -> bool:
    """By its first image. A row of JSONL can have a list called `images` too, but of other things."""
    if _FIRST_KEY.match(start):
        with (
            opened(file, options.encoding) as text,
            suppress(ValueError, RecursionError),
        ):  # as JSON of rows, its fault is told
            for key, item in Items(text, options.max_line_length).by_key():
                if key == "images":
                    image = json.loads(item)
                    return isinstance(image, dict) and "id" in image and any(map(image.get, _ADDRESS_KEYS))
    return False


def read_coco(file: File, options: InputOptions) -> Iterator[Row]:
    with closing(sqlite3.connect("", check_same_thread=False)) as index:  # a temporary file, so memory stays flat
        index.execute("create table items (kind, owner, item)")
        with opened(file, options.encoding) as text:
            notices, items = encoding_note(file, text), Items(text, options.max_line_length)
            index.executemany("insert into items values (?, ?, ?)", _items(items, text.encoding))
        index.execute("create index by_owner on items (kind, owner)")

        def of(kind: str, owner: Any) -> list[dict[str, Any]]:
            found = index.execute("select item from items where kind = ? and owner = ? order by rowid", (kind, owner))
            return [json.loads(item) for (item,) in found]

        owners = "select owner from items where kind = 'images'"
        (strays,) = index.execute(f"select count(*) from items where kind = 'annotations' and owner not in ({owners})")
        notices += (f"{strays[0]:,} annotation(s) in {file.name} name no image of it.",) * bool(strays[0])
        images = index.execute("select owner, item from items where kind = 'images' order by rowid")
        for number, (owner, item) in enumerate(images, 1):
            columns, annotations = json.loads(item), of("annotations", owner)
            columns["image"] = next(filter(None, map(columns.get, _ADDRESS_KEYS)), None)
            columns["captions"] = [one["caption"] for one in annotations if "caption" in one]
            columns["annotations"] = [one for one in annotations if "caption" not in one]
            for one in columns["annotations"]:
                for category in of("categories", str(one.get("category_id"))):
                    one["category"] = category.get("name")
            row = Row(file, f"{file.name}#row={number}", columns, notices=notices)
            if not columns["image"]:
                row.error = RowError("no_image", f"{row.place} has no file_name")
            yield row


def _items(items: Items, encoding: str) -> Iterator[tuple[str, str, str]]:
    for kind, item in items.by_key():
        if kind in ("images", "annotations", "categories"):
            if fault := fault_in(item, encoding):
                raise ValueError(f"one of its {kind} {fault}")
            if not isinstance(fields := json.loads(item), dict):
                raise ValueError(f"one of its {kind} is not an object")
            yield kind, str(fields.get("image_id" if kind == "annotations" else "id")), item
