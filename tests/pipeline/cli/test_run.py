"""The command as a user runs it, with a real engine."""

import os

import pytest
from PIL import Image

from tests.support.command import invoke
from tests.support.jobs.echo import manifest, stored, write_jsonl
from tests.support.models import oracle
from tests.support.models.chats import PHOTOS, image, turn
from tests.support.models.families import SMOLVLM
from tests.support.processes import panscan


@pytest.mark.real_weights
def test_smolvlm_captions_real_photos_as_generate_does(tmp_path):
    settings = ["input.limit=2", "output.token_ids=true", f"output.path={tmp_path}"]
    run = panscan("run", "configs/caption.yaml", *settings, cwd=PHOTOS.parent.parent)
    assert (run.returncode, run.stdout) == (0, ""), run.stderr
    assert "2 of 2 row(s) done, 0 failed" in run.stderr
    assert not [line for line in run.stderr.splitlines() if "INFO" in line or "WARN" in line or ".cc:" in line]
    assert "The engine was busy" in run.stderr
    assert manifest(tmp_path)["bottleneck"]["stage"] == "generate"
    assert {"fetch", "decode", "preprocess", "generate", "write"} <= manifest(tmp_path)["timings"]["stages"].keys()
    assert manifest(tmp_path)["notices"] == []
    assert len(manifest(tmp_path)["model_commit"]) == 40
    shown = invoke("show", tmp_path).stdout
    for name in ("astronaut.jpg", "cameraman.jpg"):
        chat = [turn("user", image(Image.open(PHOTOS / name)), "Describe this photo in one sentence.")]
        inputs, row = oracle.inputs(SMOLVLM, chat, do_image_splitting=False), stored(tmp_path)[name]
        assert row["prompt_token_ids"] == inputs["input_ids"][0].tolist()
        assert row["completion_token_ids"] == oracle.completion(SMOLVLM, inputs, 64)
        assert f"{name}\n  {row['response']}\n" in shown


def test_too_many_failed_rows_exit_1(tmp_path, checkpoint):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q", "image": "gone.png"}])
    run = invoke("run", f"input.path={path}", f"model.name={checkpoint('gemma3')}", f"output.path={tmp_path}/out")
    assert run.returncode == 1
    assert "1 fetch: not_found" in run.stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("input.pth=x", "did you mean input.path"),
        (f"input.path={PHOTOS}/nothing", "matches no file; "),
        ("prompt.user={{ caption }}", "names the column caption, which no row has; its columns are: image"),
        ("model.name=./no/such/folder", "neither a folder nor a model on the hub"),
        ("model.name=nobody/no-such-model", "nobody/no-such-model"),
        ("output.path=/dev/null/out", "cannot write to /dev/null/out"),
    ],
)
def test_what_cannot_be_used_exits_2_with_one_line(tmp_path, server, checkpoint, setting, message):
    settings = [
        f"input.path={PHOTOS}",
        "prompt.user=Hi",
        f"model.name={checkpoint('gemma3')}",
        f"output.path={tmp_path}",
    ]
    if setting.startswith("model.name"):  # the hub's client reads its address when it is imported
        run = panscan("run", *settings, setting, env=os.environ | {"HF_ENDPOINT": server.url})
    else:
        run = invoke("run", *settings, setting)
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr
    assert len(run.stderr.splitlines()) == 1
