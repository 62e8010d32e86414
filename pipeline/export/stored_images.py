"""Gets back the images of finished rows: embedded ones as they are, and the others from their addresses."""

import asyncio
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pipeline.execution.ray.actors import apply_at_once
from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.record import Picture, Record
from stages.media.fetch import Fetch, FetchOptions

COLUMNS = ["id", "images", "image_info"]
_PAGE = re.compile(r"(.*)#page=(\d+)", re.DOTALL)
_AT_ONCE = 16


def with_images(rows: Iterable[dict[str, Any]], options: FetchOptions) -> Iterator[tuple[dict[str, Any], Record]]:
    """Each row, with a record that holds its images' bytes, or the reason why they cannot be had."""
    fetch, rows = Fetch(options, Meter()), iter(rows)
    with asyncio.Runner() as runner:
        try:
            while batch := list(islice(rows, _AT_ONCE)):
                records = [Record(row["id"], images=list(map(_picture, row["images"]))) for row in batch]
                runner.run(apply_at_once(fetch, records))
                for row, record in zip(batch, records, strict=True):
                    for picture, info in zip(record.images, row["image_info"], strict=False):
                        if picture.address and picture.sha256 != info["sha256"]:
                            record.fail("fetch", RowError("changed", f"{picture.address} has changed since the run"))
                    yield row, record
        finally:
            runner.run(fetch.close())


def _picture(image: dict[str, Any]) -> Picture:
    if image["bytes"] is not None:
        return Picture(data=image["bytes"])
    page = _PAGE.fullmatch(image["path"])
    return Picture(page[1], page=int(page[2])) if page else Picture(image["path"])
