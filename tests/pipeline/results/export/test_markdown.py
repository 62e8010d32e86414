"""A document's pages, exported as Markdown."""

import pytest

from pipeline.results.export.destination import Destination
from pipeline.results.export.formats import export
from tests.support.documents import write_pdf
from tests.support.jobs.echo import stored
from tests.support.jobs.outputs import write_output
from tests.support.models.chats import PHOTOS
from tests.support.processes import panscan

PROMPT = {"user": "Convert this page."}


def test_markdown_has_the_pages_in_order_and_marks_the_bad_ones(tmp_path):
    (folder := tmp_path / "in/deep").mkdir(parents=True)
    write_pdf(folder / "a.pdf", 12)
    replies = {
        f"deep/a.pdf#page={n}": f"<doctag><text><loc_1><loc_1><loc_9><loc_9>P{n}</text></doctag>" for n in range(1, 12)
    }
    replies["deep/a.pdf#page=2"] = None
    replies["deep/a.pdf#page=10"] = (replies["deep/a.pdf#page=10"][:-9] + "<text><loc_1>", "length")
    output = write_output(tmp_path / "in", tmp_path / "out", replies, prompt=PROMPT, input={"limit": 11})
    export(output, Destination(str(tmp_path / "md")), "markdown")
    assert (tmp_path / "md/deep/a.md").read_text().rstrip().split("\n\n") == [
        "P1",
        "> **[Page 2 failed: planted]**",
        *(f"P{n}" for n in range(3, 11)),
        "> **[Page 10 is cut off: it reached the token limit]**",
        "P11",
        "> **[Page 12 has not been run]**",
    ]


@pytest.mark.real_weights
@pytest.mark.slow
def test_granite_docling_converts_a_page_with_a_heading_paragraphs_and_a_table(tmp_path):
    run = panscan(
        "run", "configs/documents.yaml", "input.limit=1", f"output.path={tmp_path}/out", cwd=PHOTOS.parent.parent
    )
    assert run.returncode == 0, run.stderr
    row = stored(tmp_path / "out")["harvest.pdf#page=1"]
    assert row["finish_reason"] == "stop"
    assert all(tag in row["response"] for tag in ("<doctag>", "<section_header_level_1>", "<otsl>", "</doctag>"))
    assert panscan("export", tmp_path / "out", tmp_path / "md", "--format", "markdown").returncode == 0
    markdown = (tmp_path / "md/harvest.md").read_text()
    assert markdown.startswith("## Harvest report\n\nThe autumn was dry")
    assert "|South|98|60|" in markdown.replace(" ", "")
