"""Which format a run writes. A folder that holds results in format 1 keeps it, so that its parts always agree."""

from dataclasses import dataclass

import pyarrow as pa

from pipeline.store import schema
from pipeline.store.output import Output
from pipeline.store.ownership import columns_of


@dataclass(frozen=True)
class PartFormat:
    version: int = 2
    outdated: tuple[str, ...] = ()  # parts in format 1, which `--overwrite` removes just before its first result

    @property
    def columns(self) -> pa.Schema:
        return schema.DATA if self.version == 2 else schema.DATA_1


def stored_format(output: Output) -> PartFormat:
    parts = output.parts("data") or output.parts("replaced")
    return PartFormat(1) if parts and columns_of(output, parts[0]) == schema.DATA_1.names else PartFormat()


def format_for_run(output: Output, overwrite: bool) -> PartFormat:
    if (stored := stored_format(output)).version == 1 and overwrite:
        return PartFormat(outdated=tuple(output.parts("data")))
    return stored
