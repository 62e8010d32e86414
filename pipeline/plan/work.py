"""The scanned input as a table, lists of its rows for tasks to work on, and reading those rows again."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import tee
from typing import Any, NamedTuple

from pipeline.inputs.options import ReadOptions
from pipeline.inputs.reading import read_shard
from pipeline.inputs.row import Row, Shard
from pipeline.plan.records import Outcome
from pipeline.plan.scan import Scan, columns_hash
from pipeline.store.files import Part
from pipeline.store.fingerprint import fingerprint_of
from pipeline.store.index import add_file
from pipeline.store.parts import grouped_by
from pipeline.store.sql import Database, literal
from stages.core.errors import UsageError
from stages.core.record import Fingerprint

_RUN = 16  # neighbouring rows that go into one cut, since they may share an image
CUT_SQL = f"position // {_RUN} % {{1}} = {{0}}"


class Listed(NamedTuple):
    id: str
    row: Row
    fingerprint: Fingerprint
    outcomes: dict[str, Outcome]  # that are stored, of the steps that it reads
    entry: dict[str, Any]  # the list's other columns


@dataclass(frozen=True)
class Work:
    """It names a shard's rows without holding them, so the driver's memory does not grow with them."""

    shard: Shard
    file: Part
    cut: int = 0  # only these of its rows, where several drivers share a shard
    cuts: int = 1

    def read(self, reading: ReadOptions) -> Iterator[Listed]:
        """A row comes only from the place that the scan found it in, and only as it was then. So none comes twice."""
        listed = (entry for batch in self.file.batches() for entry in batch.to_pylist())
        entries, copies = tee(one for one in listed if one["position"] // _RUN % self.cuts == self.cut)
        rows = read_shard(self.shard, reading, (entry["position"] for entry in copies))
        for (row_id, row), entry in zip(rows, entries, strict=False):
            fingerprint, _ = fingerprint_of(row, reading.input)
            outcomes = {name: Outcome(**one) for name, one in (entry.get("outcomes") or {}).items() if one}
            # The replies that it reads were made from its image files as the scan found them.
            touched = outcomes and fingerprint.stat != entry["stat_hash"]
            if touched and not (reading.transform or reading.input.trust_images):
                continue
            if (row_id, columns_hash(row, fingerprint)) == (entry["id"], entry["columns_hash"]):
                yield Listed(row_id, row, fingerprint, outcomes, entry)


class Input:
    """The shards that a scan has done so far. Their ids are distinct."""

    def __init__(self, scan: Scan, database: Database) -> None:
        self.scan, self.database, self.scanned = scan, database, list(scan.scanned)
        files = database.select_from([one.file.part(scan.output) for one in self.scanned])
        self.table = f"(select id, file_number as shard, position, stat_hash, columns_hash from ({files}))"
        ((self.rows, self.checksum),) = database.all(f"select count(*), coalesce(sum(hash(id)), 0) from {self.table}")
        suspects = database.table(f"select hash(id) from {self.table} group by all having count(*) > 1")
        repeated = f"select id from {self.table} where hash(id) in (from {suspects}) group by id having count(*) > 1"
        if found := database.all(f"select id, count(*) over () from ({repeated}) order by id limit 1"):
            self._refuse(*found[0])

    def lists_of(self, query: str) -> dict[int, Work]:
        """By shard. The query gives the columns of `table`, and any others."""
        groups = grouped_by("shard", self.database.batches(f"from ({query}) order by shard, position", 2**16))
        return {n: Work(self.scanned[n].shard, add_file(self.scan.output, "work", rows)) for n, rows in groups}

    def _refuse(self, row_id: str, repeated: int) -> None:
        twins = self.lists_of(f"from {self.table} where id = {literal(row_id)} order by shard, position limit 2")
        places = [one.row.place for work in twins.values() for one in work.read(self.scan.reading)]
        if len(places) < 2:
            raise UsageError("the input changed while it was being read, or input.transform gives other ids each time")
        raise UsageError(
            f"the id {row_id!r} appears twice, at {places[0]} and {places[1]} ({repeated:,} id(s) repeat); "
            "name a column of distinct values as input.id, or set input.id='' to use each row's place"
        )
