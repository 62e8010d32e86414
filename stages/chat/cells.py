"""A row's cells: finding one by its name, and the lists and records that CSV files hold as text."""

import ast
import json
import re
import unicodedata
import warnings
from typing import Any

_OPENING = re.compile(r"""\s*(\[\s*[]{'"]|\{\s*['"])""")
_NO_COMMA = re.compile(r"""^\s*\[\s*('[^']*'|"[^"]*")\s+['"]""")


def folded(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(unicodedata.normalize("NFC", name).casefold().split())


class UserRow(dict[str, Any]):
    """A row for the user's code, in which a name finds what it would find in a prompt.

    A prompt's names are known beforehand, so the reader renames the columns for it. A function's are not.
    """

    def __missing__(self, name: str) -> Any:
        if (key := self._key(name)) is not None:
            return self[key]
        fields = super().get("json")  # of a sample in a tar
        if isinstance(fields, dict) and name in fields:
            return fields[name]
        raise KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return self.get(name, self) is not self

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(name if super().__contains__(name) else self._key(name) or name, *default)

    def _key(self, name: object) -> str | None:
        alike = [key for key in self if folded(str(key)) == folded(str(name))]
        return alike[0] if len(alike) == 1 else None


def structured(cell: Any) -> Any:
    """The value that the text spells in JSON, or in Python as pandas writes it. Any other cell stays as it is."""
    if not isinstance(cell, str) or not _OPENING.match(cell):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        if _NO_COMMA.match(cell):  # Python would join the items
            raise ValueError("the cell is a printed numpy array, with no commas; save it as a list") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell


def as_text(value: Any) -> str:
    """As a person would write it. pandas makes 3.0 of a 3 whose column has gaps."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
