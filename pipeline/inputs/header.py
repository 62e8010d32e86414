"""Finds a table's header below a title or comments, by the column names that the job looks for or else by its shape."""

import re
from dataclasses import dataclass
from itertools import takewhile

from pipeline.inputs.options import ReadOptions
from stages.chat.cells import folded
from stages.chat.image_references import IMAGE_ENDINGS, VIDEO_ENDINGS

LOOK_AHEAD = 64  # lines that are not blank
_MEDIA_FILE = re.compile(rf"\.({'|'.join(IMAGE_ENDINGS + VIDEO_ENDINGS)})$", re.IGNORECASE)
_ADDRESS = re.compile(r"://|\.(jpe?g|png|webp)$", re.IGNORECASE)
_USUAL = re.compile(r"image_?\d+|file_names?")
_PROSE = re.compile(r"[\s:#]")


@dataclass(frozen=True)
class Line:
    """One of a table's first lines, which is not blank."""

    number: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The first cell always counts, since pandas leaves it empty above its index."""
        return 1 + sum(bool(cell.strip()) for cell in self.cells[1:])

    @property
    def is_comment(self) -> bool:
        return self.cells[0].lstrip().startswith(("# ", "##", "//"))

    @property
    def names_media(self) -> bool:
        return not self.is_comment and any(_MEDIA_FILE.search(cell.strip()[-8:]) for cell in self.cells)


class Head:
    """A table's first lines. Where they do not show which one is the header, it is the first."""

    def __init__(self, lines: list[Line], reading: ReadOptions) -> None:
        self.lines = lines
        self._wanted = set(map(folded, reading.wanted_columns))
        is_given = reading.input.header or reading.input.skip_lines
        self.start = 0 if is_given or not lines else self._find()  # the header's index

    def note(self, name: str) -> tuple[str, ...]:
        if not self.start:
            return ()
        first, header = self.lines[0], self.lines[self.start]
        text = ", ".join(filter(None, map(str.strip, first.cells)))[:60]
        return (
            f"The header of {name} is on line {header.number}. {self.start} line(s) above it, from {text!r} on, "
            "are not rows.",
        )

    @property
    def has_known_columns(self) -> bool:
        """Not so for notes that explain the columns, which list their names one below the other."""
        if any(line.names_media for line in self.lines):
            return True
        if len(table := self.lines[self.start :]) < 2:
            return False
        return bool(self._known(table[0].cells)) and len(self._known([line.cells[0] for line in table])) < 2

    @property
    def is_grid(self) -> bool:
        return sum(line.width > 1 for line in self.lines) > 1

    def _find(self) -> int:
        lines = list(takewhile(lambda line: not line.names_media, self.lines))  # a row is never taken for a title
        known = [len(self._known(line.cells)) for line in lines]
        named = [
            at
            for at, count in enumerate(known)
            if count and all(self._is_title(above, at, known) for above in range(at))
        ]
        if named:
            return max(named, key=lambda at: (known[at], not lines[at].is_comment))
        # No name is known, so it is a line of words that is wider than all above it, and as wide as those below.
        widths = [line.width for line in self.lines]
        for at, line in enumerate(lines[: len(widths) - 1]):
            if max(widths[at + 1 :]) <= line.width and not line.is_comment:
                has_title = all(
                    one.width < line.width or (one.is_comment and one.width > line.width) for one in lines[:at]
                )
                is_words = all(any(map(str.isalpha, cell)) for cell in line.cells if cell.strip())
                return at if has_title and is_words and line.width in widths[at + 1 :] else 0
        return 0

    def _is_title(self, above: int, at: int, known: list[int]) -> bool:
        line, header = self.lines[above], self.lines[at]
        if line.width == header.width and known[above]:
            return False
        if line.is_comment:
            return known[above] <= known[at]
        if line.width < header.width or (line.cells[0].startswith("#") and not known[above]):
            return known[above] < known[at]
        # It is as wide as the header, which might then be a row that happens to hold a column's name.
        is_apart = header.number > self.lines[at - 1].number + 1
        is_sure = known[at] > 1 or is_apart or any(below.names_media for below in self.lines[at + 1 : at + 2])
        return is_sure and not known[above] and any(map(_PROSE.search, line.cells))

    def _known(self, cells: list[str]) -> set[str]:
        names = (folded(cell) for cell in cells if len(cell) < 256)
        return {name for name in names if name in self._wanted or _USUAL.fullmatch(name)}


def header_in(cells: list[str], line: int) -> list[str]:
    names = [cell.strip() for cell in cells]
    if any(map(_ADDRESS.search, names)):
        raise ValueError(f"line {line} holds an image's address, not a header; name the columns in input.header")
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise ValueError(f"the header on line {line} has the column {name} twice")
        seen.add(name)
    return names
