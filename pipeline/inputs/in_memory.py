"""The tables that a Python program holds: their rows, and the same kind of table with more columns."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from pipeline.inputs.python_values import as_arrow, as_cell
from pipeline.inputs.readers.arrow import rows_in
from stages.core.errors import UsageError


def is_instance(data: Any, module: str, name: str) -> bool:
    """Without importing the module: if it is not there, nothing is of its classes."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def rows_of(data: Any) -> Iterator[dict[str, Any]]:
    if is_instance(data, "pandas", "DataFrame"):
        lines = zip(data.index, *(column for _, column in data.items()), strict=True)
        rows: Any = (dict(zip(data.columns, cells, strict=True)) for _, *cells in lines)
    elif is_instance(data, "datasets", "Dataset") and data.format["type"] == "custom":
        rows = data
    elif is_instance(data, "datasets", "Dataset"):  # as it is stored, so no image is decoded only to be encoded
        rows = (row for table in data.with_format("arrow").iter(64) for row in table.to_pylist())
    elif isinstance(data, pa.Table):
        rows = rows_in(data.to_batches())
    elif isinstance(data, Sequence) and all(isinstance(row, Mapping) for row in data):
        rows = data
    else:
        kinds = "a list of dicts, a pandas or Arrow table, or a Dataset of datasets or Ray"
        raise UsageError(f"the data must be {kinds}, and not this {type(data).__name__}")
    return ({str(name): as_cell(value) for name, value in row.items()} for row in rows)


def columns_of(data: Any) -> list[str]:
    if isinstance(data, Sequence):
        return list(dict.fromkeys(name for row in data for name in row))
    return list(data.columns if is_instance(data, "pandas", "DataFrame") else data.column_names)


def with_columns(data: Any, added: dict[str, list[Any]]) -> Any:
    """A new table. A column of the data's own that has one of these names gets the prefix `input_`."""
    names, moved = columns_of(data), {}
    for name in (name for name in added if name in names):
        moved[name] = next(free for count in range(1, len(names) + 2) if (free := "input_" * count + name) not in names)
    if isinstance(data, Sequence):
        rows = zip(
            data, (dict(zip(added, cells, strict=True)) for cells in zip(*added.values(), strict=True)), strict=True
        )
        return [{moved.get(name, name): value for name, value in row.items()} | more for row, more in rows]
    if is_instance(data, "pandas", "DataFrame"):
        series = sys.modules["pandas"].Series
        more = {name: series(values, data.index, object).array for name, values in added.items()}
        return data.rename(columns=moved).assign(**more)
    if not isinstance(data, pa.Table) and data.format["type"] == "custom":  # its transform could hide our columns
        data = data.with_format(None)
    data = data.rename_columns(moved) if moved else data
    for name, values in added.items():
        data = (data.append_column if isinstance(data, pa.Table) else data.add_column)(name, as_arrow(values))
    return data
