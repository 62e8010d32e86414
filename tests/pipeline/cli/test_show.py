"""`panscan show`."""

from pipeline.execute.worker import Worker
from tests.support.command import invoke
from tests.support.jobs.echo import write_jsonl
from tests.support.jobs.outputs import write_output
from tests.support.models.chats import encoded, picture, turn


def test_one_row_whole_a_failed_row_and_an_unknown_id(checkpoint, tmp_path):
    (tmp_path / "wide.png").write_bytes(encoded(picture(0, (600, 300))))
    rows = [
        {"id": "a", "messages": [turn("user", {"type": "image"}, "what is it")], "image": "wide.png", "label": 3},
        {"id": "b", "question": "q", "image": "gone.png"},
    ]
    path, out = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    write_output(path, out, {"a": "a \x1b[2Jsign"}, Worker, model=checkpoint("gemma3"), pan_and_scan={"enabled": True})
    shown = invoke("show", out, "a").stdout
    assert f"user:\n    [image {tmp_path}/wide.png, 600x300]\n      crop [0, 0, 300, 300]\n" in shown
    assert "help·you·see·better·<start_of_image>·<start_of_image>what·is·it<end_of_turn>↵\n" in shown
    assert "ended by stop)\n  a \\x1b[2Jsign\n" in shown
    assert '{"label": 3}' in shown
    assert "b failed in fetch: not_found" in invoke("show", out, "b").stdout
    unknown = invoke("show", out, "c")
    assert (unknown.returncode, unknown.stderr) == (2, f"panscan: {out} has no row 'c'; its ids are like a\n")
    assert invoke("show", tmp_path).returncode == 2
