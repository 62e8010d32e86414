"""Image files, each one row."""

from collections.abc import Iterator

from pipeline.sources.options import InputOptions
from pipeline.sources.row import File, Row


def read_image(file: File, options: InputOptions) -> Iterator[Row]:
    yield Row(file, file.name, {"image": file.address})
