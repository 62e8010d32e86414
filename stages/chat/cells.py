"""Lists and records in a cell of text, as CSV files hold them."""

import ast
import json
import re
import warnings
from typing import Any

_OPENING = re.compile(r"""\s*(\[\s*[]{'"]|\{\s*['"])""")
_NO_COMMA = re.compile(r"""^\s*\[\s*('[^']*'|"[^"]*")\s+['"]""")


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
