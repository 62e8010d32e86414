"""The Markdown of a page whose reply fell into a loop."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reportlab.pdfgen.canvas import Canvas

from tests.support.command import invoke
from tests.support.jobs.echo import run_echo

AT = "<loc_1><loc_2><loc_30><loc_40>"


@pytest.mark.parametrize(
    ("ending", "kept"),
    [
        (f"<text>{AT}Contents " + ". " * 600, "Contents ."),
        (f"<otsl>{AT}<ched>Lot<ched>Sold<nl><fcel>North<fcel>12<nl><fcel>South" + "<ecel>" * 600, "| North"),
    ],
    ids=["dots", "empty cells"],
)
def test_what_was_read_before_the_loop_is_kept_and_the_text_layer_follows(tmp_path, ending, kept):
    canvas = Canvas(str(tmp_path / "a.pdf"))
    canvas.drawString(50, 700, "The north field ``` <b>")
    canvas.save()
    run_echo(tmp_path, tmp_path / "a.pdf", prompt={"user": "q"})
    (part,) = (tmp_path / "out").glob("data/*")
    table, changes = pq.read_table(part), {"response": f"<doctag><text>{AT}Harvest</text>{ending}"}
    rows = [row | changes | {"finish_reason": "repetition"} for row in table.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), part)
    assert invoke("export", str(tmp_path / "out"), str(tmp_path / "md"), "--format", "markdown").returncode == 0
    read, marked = (tmp_path / "md/a.md").read_text().split("> **[Page 1 is cut off: the model fell into a loop]**")
    assert (read.startswith("Harvest"), kept in read, len(read) < 200) == (True, True, True)
    assert marked.endswith("which the model did not write]**\n\n````text\nThe north field ``` <b>\n````\n")
