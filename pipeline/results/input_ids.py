"""The ids of a job's input in their order, which its parts do not keep: from the index, or by scanning the input."""

import tempfile
from functools import partial

from pipeline.inputs.listing import Listing, list_input
from pipeline.inputs.options import InputOptions, ReadOptions
from pipeline.plan.scan import Scan
from pipeline.store.files import Output
from pipeline.store.index import CATALOG, Catalog
from pipeline.store.manifest import Manifest, prefix_of
from pipeline.store.snapshot import Snapshot
from pipeline.store.sql import Database
from stages.chat.prompt import PromptOptions
from stages.core.generation import GenerationOptions


def stored_input(manifest: Manifest, outputs: list[Output]) -> tuple[Listing, ReadOptions]:
    """`input.transform` is not applied: reading a folder must not run code that its `run.json` names."""
    options = InputOptions.model_validate(manifest.config["input"] | {"transform": None})
    holds = [partial(output.holds, prefixes=list(map(prefix_of, manifest.steps))) for output in outputs]
    listing = list_input(options, lambda address: any(one(address) for one in holds))
    return listing, ReadOptions(options, PromptOptions(), GenerationOptions(), 0, {})


def of_outputs(outputs: list[tuple[Snapshot, Manifest]], database: Database) -> str:
    ranks: dict[str, int] = {}  # of the input's shards, which the outputs of an array job share

    def query(catalog: Catalog, output: Output) -> str:
        own = [ranks.setdefault(file.place, len(ranks)) for file in catalog.files]
        rows = database.select_from([file.part(output) for file in catalog.files])
        return f"select id, images, {own}[file_number + 1] as rank, position from ({rows})"

    queries = []
    for snapshot, manifest in outputs:
        catalog = Catalog.parse(snapshot.read(CATALOG))
        if catalog.files and catalog.intact(snapshot.output) == catalog.files:
            queries.append(query(catalog, snapshot.output))
            continue
        with tempfile.TemporaryDirectory() as folder:
            scan = Scan(*stored_input(manifest, [snapshot.output]), Output(folder)).finish()
            once_each = "qualify row_number() over (partition by id order by rank, position) = 1"
            queries.append(
                f"from {database.table(f'from ({query(Catalog.parse(scan.catalog), scan.output)}) {once_each}')}"
            )
    return f"({' union all '.join(queries)})"
