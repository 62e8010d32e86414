"""What is left of some work, by what the store holds, after the process that was doing it has died."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pipeline.plan.diff import with_outcomes
from pipeline.plan.work import CUT_SQL, Work
from pipeline.store.files import Output
from pipeline.store.index import add_file
from pipeline.store.parts import grouped_by
from pipeline.store.snapshot import Snapshot
from pipeline.store.sql import Database, literal


def leftovers(
    work: list[Work], output: Output, reads: Mapping[str, Sequence[str]]
) -> tuple[list[Work], Counter[tuple[str, str]]]:
    """`reads` has the steps of the pass, each with those that it reads. Also counts the rest by step and status."""
    if not work:
        return [], Counter()
    read = list(dict.fromkeys(name for names in reads.values() for name in names))
    folders = Snapshot(output, list(dict.fromkeys([*reads, *read]))).steps
    with Database() as db:
        live = {name: folder.rows(db) for name, folder in folders.items()}
        own_cut = CUT_SQL.format(*(f"{[getattr(one, name) for one in work]}[piece + 1]" for name in ("cut", "cuts")))
        wanted = db.table(f"""
            select id, file_number as piece, position, stat_hash, columns_hash, failed_before, unnest(steps) as step
            from ({db.select_from([one.file for one in work])}) where {own_cut}""")
        stored = " union all ".join(f"select id, {literal(name)} as step, status from {live[name]}" for name in reads)
        rows = db.table(f"from {wanted} left join ({stored}) using (id, step)")
        done = db.all(f"select step, status, count(*) from {rows} where status is not null group by all")
        left = f"""select id, piece, position, stat_hash, columns_hash, failed_before, list(step) as steps
            from {rows} where status is null group by all"""
        query = f"from ({with_outcomes(left, {name: live[name] for name in read})}) order by piece, position"
        lists = grouped_by("piece", db.batches(query, 2**16))
        found = [Work(work[piece].shard, add_file(output, "work", table)) for piece, table in lists]
    return found, Counter({(step, status): count for step, status, count in done})
