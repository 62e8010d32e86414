"""Reads a job's input again, for what its output does not keep: the rows' order, and the columns' types."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.sources.listing import list_input
from pipeline.sources.options import InputOptions, ReadOptions
from pipeline.sources.reading import read_shard
from pipeline.sources.row import Row
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.schema import address_of
from stages.chat.image_references import pictures_in
from stages.chat.prompt import PromptOptions
from stages.core.errors import RowError
from stages.core.generation import GenerationOptions


class Input:
    """`input.transform` is not applied: reading a folder must not run code that its `run.json` names."""

    def __init__(self, output: Output) -> None:
        manifest = Manifest.require(output)
        self.options = InputOptions.model_validate(manifest.config["input"] | {"transform": None, "limit": None})
        self._reading = ReadOptions(self.options, PromptOptions(), GenerationOptions(), 0, {})
        steps = tuple(f"{output.address}/{name}/" for name in manifest.steps)
        self._shards = list_input(
            self.options, lambda address: output.holds(address) or address.startswith(steps)
        ).shards

    def rows(self) -> Iterator[tuple[str, Row]]:
        return (found for shard in self._shards for found in read_shard(shard, self._reading))

    def addresses_in(self, row: Row) -> list[str] | None:
        """Of its image columns."""
        root = self.options.image_root or row.file.folder
        try:
            cells = [pictures_in(row.columns.get(name), root) for name in self.options.image_columns(row.columns)]
        except RowError:
            return None
        return [address for cell in cells for picture in cell if (address := address_of(picture))] or None

    def types(self) -> dict[str, pa.DataType]:
        """Of the columns on which all of its parquet files agree."""
        found: dict[str, set[pa.DataType]] = {}
        for shard in (shard for shard in self._shards if shard.format == "parquet"):
            with shard.files[0].open() as stream:
                for field in pq.read_schema(stream):
                    found.setdefault(field.name, set()).update({field.type} - {pa.null()})
        all_parquet = all(shard.format == "parquet" for shard in self._shards)
        return {name: kinds.pop() for name, kinds in found.items() if len(kinds) == 1 and all_parquet}
