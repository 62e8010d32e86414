"""Scoring and comparing stored runs, ranking options, and the shipped configs."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest

from pipeline.config.loading import load_config
from pipeline.evaluation.options import EvaluationOptions
from pipeline.evaluation.score import score
from pipeline.report.page import report
from pipeline.store.output import Output
from stages.core.errors import UsageError
from tests.support import oracle
from tests.support.chats import PHOTOS, encoded, image, picture, turn
from tests.support.echo import run_echo, stored, write_jsonl
from tests.support.families import SMOLVLM
from tests.support.harness import Harness
from tests.support.inputs import records_of
from tests.support.outputs import write_output
from tests.support.processes import panscan

ROOT = PHOTOS.parent.parent
ANSWERS = {"a": "cat", "b": "dog", "c": "cow", "d": "hen", "e": None}
KEYS = ["evaluation.reference=answer", "evaluation.metrics=[exact_match, cer]"]


def answered(folder, replies, answers=ANSWERS, **sections):
    folder.mkdir(exist_ok=True)
    rows = [{"id": key, "question": "q", "answer": answer, "kind": key < "c"} for key, answer in answers.items()]
    return write_output(write_jsonl(folder / "rows.jsonl", rows), folder / "out", replies, **sections)


def test_failures_stay_in_the_denominator_and_rows_with_no_reference_are_reported(tmp_path):
    output = answered(tmp_path, {"a": "Cat.", "b": "dog", "c": "cot", "d": None})
    run = panscan("score", output, *KEYS, "evaluation.group_by=kind")
    assert run.returncode == 0, run.stderr
    assert "over 4 row(s); 1 failed, 1 not scored" in run.stdout.splitlines()[0]
    scores = json.loads(first := (tmp_path / "out/scores.json").read_text())
    assert scores["metrics"]["exact_match"] == {"value": 0.5, "low": 0, "high": 1, "n": 4}
    assert scores["metrics"]["cer"]["value"] == (2 + 0 + 1 + 3) / 12
    assert scores["groups"]["kind"]["true"]["metrics"]["exact_match"] == {"value": 1, "low": 1, "high": 1, "n": 2}
    assert scores["groups"]["kind"]["false"]["counts"] == {"failed": 1, "unreadable": 0, "no_reference": 1}
    rows = pq.read_table(tmp_path / "out/scores.parquet").to_pydict()
    assert (rows["id"], rows["exact_match"], rows["failed"]) == (list("abcd"), [1, 1, 0, 0], [False] * 3 + [True])
    score(output, EvaluationOptions(reference="answer", metrics=["exact_match", "cer"], group_by="kind"))
    assert (tmp_path / "out/scores.json").read_text() == first


@pytest.mark.parametrize(("threshold", "status"), [("exact_match=0.25", 0), ("exact_match=0.3", 1), ("cer=0.2", 1)])
def test_a_threshold_sets_the_exit_status(tmp_path, threshold, status):
    run = panscan("score", answered(tmp_path, {"a": "cat"}), *KEYS, f"evaluation.thresholds.{threshold}")
    assert (run.returncode, "its threshold" in run.stdout) == (status, bool(status))


def test_a_users_own_function_is_found_from_the_current_folder(tmp_path):
    (tmp_path / "mine.py").write_text("def size(reply, refs):\n    return None if refs == ['hen'] else len(reply)")
    output = answered(tmp_path, {"a": "x", "b": "xx", "c": "xxx"})
    run = panscan("score", output, KEYS[0], "evaluation.metrics=mine:size", cwd=tmp_path)
    assert run.stdout.startswith("mine:size: 2.000 (1.000 to 3.000) over 3 row(s)"), run.stderr
    assert "could not score 1 row(s)" in run.stdout


def test_unreadable_choices_are_wrong_and_counted_apart(tmp_path):
    output = answered(tmp_path, {"a": "A", "b": "C", "c": "maybe", "d": None}, dict(zip("abcd", "ABCD", strict=True)))
    scores = score(output, EvaluationOptions(reference="answer", metrics="multiple_choice"))
    assert (scores.metrics["multiple_choice"].value, scores.counts.unreadable, scores.counts.failed) == (0.25, 1, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "evaluation.metrics is required"),
        (["evaluation.metrics=anls"], "need evaluation.reference"),
        ([KEYS[0], "evaluation.metrics=anl"], "anl is neither"),
        ([KEYS[1], "evaluation.reference=answers"], "no row has; they have: id, question, answer"),
        ([KEYS[0], "evaluation.metrics=nowhere:f"], "cannot import nowhere:f"),
        ([KEYS[0], "evaluation.metrics=math:sqrt"], "fails on the row a"),
        ([*KEYS, "generation.seed=1"], "and not generation"),
    ],
)
def test_a_mistake_in_scoring_exits_2_with_one_line(tmp_path, settings, message):
    run = panscan("score", answered(tmp_path, {}), *settings)
    assert (run.returncode, len(run.stderr.splitlines()), message in run.stderr) == (2, 1, True), run.stderr


def test_compare_pairs_rows_by_id_and_says_what_differs(tmp_path):
    a = answered(tmp_path / "a", {"a": "cat", "b": "x", "c": "x", "d": "x"})
    b = answered(tmp_path / "b", {"b": "dog", "c": "cow"}, ANSWERS | {"z": "ant"}, pan_and_scan={"enabled": True})
    assert "has no scores" in panscan("compare", a, b).stderr
    for output in (a, b):
        score(output, EvaluationOptions(reference="answer", metrics=["exact_match", "cer", "bleu"]))
    score(b, EvaluationOptions(reference="answer", metrics=["exact_match", "cer", "bleu"], group_by="kind"))
    lines = panscan("compare", a, b).stdout
    assert "evaluation." not in lines
    assert "exact_match: A 0.250, B 0.500, B - A +0.250 (" in lines
    assert lines.count("of 4 row(s), B won 2 and lost 1\n  won: b, c\n  lost: a\n") == 2
    assert f"A: {a}: 15 prompt and 10 new tokens" in lines
    assert "pan_and_scan.enabled: A false, B true" in lines
    assert "The ids do not match: 1 scored row(s) are in B alone, such as z" in lines
    assert "exact_match: A 0.250, B 0.250, B - A +0.000 (+0.000 to +0.000)" in panscan("compare", a, a).stdout


def test_a_run_with_metrics_scores_itself_and_leaves_no_stale_scores(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": q, "answer": "yes"} for q in ("yes", "no", "yes")])
    evaluation = {"reference": "answer", "metrics": "exact_match"}
    with pytest.raises(UsageError, match=r"evaluation\.reference names the column label"):
        run_echo(tmp_path, path, evaluation=evaluation | {"reference": "label"})
    first = run_echo(tmp_path, path, input={"limit": 2}, evaluation=evaluation)
    gated = run_echo(tmp_path, path, input={"limit": 2}, evaluation=evaluation | {"thresholds": {"exact_match": 0.6}})
    assert (first.scores, first.ok, gated.ok, gated.skipped) == ({"exact_match": 0.5}, True, False, 2)
    page = Path(str(report([Output(first.output)])))
    assert page.exists()
    run_echo(tmp_path, path)
    assert (len(stored(tmp_path / "out")), list(tmp_path.glob("out/scores.*")), page.exists()) == (3, [], False)


@pytest.mark.parametrize(
    "family", ["gemma3", "qwen3-vl", pytest.param(SMOLVLM, marks=[pytest.mark.real_weights, pytest.mark.slow])]
)
def test_options_are_ranked_as_by_a_plain_forward_pass_with_the_image_encoded_once(checkpoint, family):
    name, options = checkpoint(family), ["a dog", "cat", "some red and blue table"]
    processor = {"do_image_splitting": False} if family == SMOLVLM else {}
    harness = Harness(name, model_={"processor": processor}, generation={"rank": "options"})
    row = {"question": "what is this", "image": encoded(picture(1)), "options": options}
    ranked, without = harness.answer([harness.record(row), harness.record(row | {"options": []})])
    asked = [turn("user", image(picture(1)), "what is this")]
    prompt = oracle.inputs(name, asked, **processor)
    wanted = []
    for option in options:
        whole = oracle.prompt_ids(name, [*asked, turn("assistant", option)], **processor)
        wanted.append(sum(oracle.logprobs(name, prompt, whole[prompt["input_ids"].shape[1] :])))
    best = wanted.index(max(wanted))
    assert ranked.reply.option_logprobs == pytest.approx(wanted, abs=2e-3)
    assert ranked.reply.text == f"{'ABC'[best]}. {options[best]}"
    assert (harness.meter.take().counts["tiles_encoded"], without.failure.kind) == (1, "bad_options")


MMMU = {"image_1": picture(1), "image_2": picture(2), "image_3": None, "subfield": "Art"}
CAPTIONS = ["A cat sits on a red mat.", "Two dogs run along the beach."]
LAYOUTS = {
    "docvqa": (
        [{"questionId": "7", "question": "Who?", "image": picture(1), "answers": ["Ann", "Ann Lee"]}],
        {"7": "ann"},
        1,
    ),
    "textvqa": (
        [{"question_id": 7, "question": "What?", "image": picture(1), "answers": ["2"] * 2 + ["3"] * 8}],
        {"7": "Two"},
        0.6,
    ),
    "chartqa": (
        [{"type": "human_test", "question": "How many?", "image": picture(1), "answer": "100"}],
        {"rows.parquet#row=1": "104"},
        1,
    ),
    "mmmu": (
        [
            MMMU
            | {
                "id": "m",
                "question": "Like <image 1>?",
                "options": "['<image 2>', 'no']",
                "answer": "B",
                "question_type": "multiple-choice",
            },
            MMMU
            | {"id": "o", "question": "<image 1> <image 2>", "options": "[]", "answer": "12", "question_type": "open"},
        ],
        {"m": "B.", "o": "11"},
        1,
    ),
    "coco-captions": (
        [
            {"question_id": f"{n}.jpg", "id": 5, "image": picture(n), "answer": [text]}
            for n, text in enumerate(CAPTIONS)
        ],
        {"0.jpg": CAPTIONS[0], "1.jpg": CAPTIONS[1]},
        10,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_benchmarks_config_reads_and_scores_its_layout(tmp_path, name):
    (rows, replies, value), config = LAYOUTS[name], load_config([str(ROOT / f"configs/{name}.yaml")])
    datasets.Dataset.from_list(rows).to_parquet(path := tmp_path / "rows.parquet")
    sections = config.model_dump(exclude_unset=True, include={"input", "prompt", "evaluation"})
    del sections["input"]["path"]
    scores = score(write_output(path, tmp_path / "out", replies, **sections), config.evaluation)
    assert (scores.metrics[config.evaluation.metrics[0]].value, scores.counts.failed) == (pytest.approx(value), 0)
    if name == "mmmu":
        parts = stored(tmp_path / "out")["m"]["messages"][0]["content"]
        assert "".join(part["text"] or "□" for part in parts).startswith("Like □?\nA. □\nB. no\nAnswer with the")


def test_the_boards_are_the_same_each_time_and_fit_their_config(tmp_path):
    for folder in "ab":
        subprocess.run(
            [sys.executable, ROOT / "examples/draw_boards.py", tmp_path / folder, "--count", "2"], check=True
        )
    assert (tmp_path / "a/board-01.png").read_bytes() == (tmp_path / "b/board-01.png").read_bytes()
    config = load_config([str(ROOT / "configs/evaluation.yaml"), f"input.path={tmp_path}/a"])
    records = records_of(config)
    assert [(record.id, len(record.images), record.failure) for record in records] == [
        (f"board-0{n}", 1, None) for n in "01"
    ]
