"""Grouping rows into blocks."""

from itertools import repeat

from hypothesis import given
from hypothesis import strategies as st

from pipeline.execute.flow.grouping import grouped
from pipeline.execute.row import ActiveRow
from stages.core.record import Media, Record


@given(st.lists(st.integers(0, 40), max_size=120).filter(lambda images: all(images.count(i) <= 16 for i in images)))
def test_near_rows_that_share_an_image_travel_in_one_block_and_none_is_lost(images):
    records = [Record(str(n), images=[Media(f"/{name}.png")]) for n, name in enumerate(images)]
    rows = [ActiveRow(record.id, None, ["step"], records={"step": record}) for record in records]
    blocks = [[row.records["step"] for row in block] for block in grouped(rows, repeat(4))]
    assert sorted(record.id for block in blocks for record in block) == sorted(record.id for record in records)
    assert sum(len({record.images[0].address for record in block}) for block in blocks) == len(set(images))
