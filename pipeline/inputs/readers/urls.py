"""A .txt file: a list of URLs or paths, or a table with tabs, which Excel saves under this ending."""

from collections.abc import Iterator
from itertools import islice

from pipeline.inputs.header import LOOK_AHEAD
from pipeline.inputs.options import InputOptions, ReadOptions
from pipeline.inputs.readers.delimited import read_tsv
from pipeline.inputs.readers.text import line_rows, opened
from pipeline.inputs.row import File, Row


def read_urls(file: File, reading: ReadOptions) -> Iterator[Row]:
    if not file.span and not holds_urls(file, reading.input):
        yield from read_tsv(file, reading)
        return
    for row, line in _lines(file, reading.input):
        row.columns = {} if row.error else {"image": line}
        yield row


def holds_urls(file: File, options: InputOptions) -> bool:
    has_tabs = ["\t" in line for _, line in islice(_lines(file, options), LOOK_AHEAD)]
    return options.format == "urls" or 2 * sum(has_tabs) <= len(has_tabs)


def _lines(file: File, options: InputOptions) -> Iterator[tuple[Row, str]]:
    with opened(file, options.encoding) as text:
        yield from (one for one in line_rows(file, text, options.max_line_length) if not one[1].startswith("#"))
