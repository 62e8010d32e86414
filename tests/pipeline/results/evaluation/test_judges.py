"""Judges, samples, fields and the user's own metrics."""

import json
from itertools import combinations
from statistics import fmean

import pytest

from pipeline.results.evaluation import cases, intervals
from pipeline.results.evaluation.metrics.verdicts import verdict_in
from pipeline.results.evaluation.options import EvaluationOptions
from pipeline.results.evaluation.score import score
from pipeline.results.reading import open_outputs
from stages.core.errors import UsageError
from tests.support.command import invoke
from tests.support.jobs.echo import manifest, stored, write_jsonl
from tests.support.jobs.outputs import write_output
from tests.support.jobs.scripted import replies, run_scripted, step
from tests.support.models.chats import picture


def judged(folder, verdicts):
    folder.mkdir()
    rows = [
        {"id": k, "question": "fail" if k == "lost" else "cat", "v": v, "ref": "cat", "k": k < "c"}
        for k, v in verdicts.items()
    ]
    evaluation = {"reference": "ref", "metrics": ["judge", "exact_match"], "group_by": "k"}
    steps = [step("answer", "{{ question }}"), step("judge", "{{ v }}{{ answer[:0] }}")]
    return run_scripted(folder, write_jsonl(folder / "rows.jsonl", rows), steps=steps, evaluation=evaluation)[0]


def test_a_judge_is_a_metric_and_a_verdict_that_cannot_be_read_is_shown_and_not_scored(tmp_path, capsys):
    verdicts = {"a": "Yes.", "b": "no", "c": "0.5", "odd": "hard to say", "down": "fail", "lost": "yes"}
    a = judged(tmp_path / "a", verdicts)
    assert a.scores == {"judge": 1.5 / 4, "exact_match": 5 / 6}
    assert "judge: 2 verdict(s) cannot be read, such as down" in capsys.readouterr().out
    scores = json.loads((tmp_path / "a/out/scores.json").read_text())
    assert (scores["counts"]["unreadable"], scores["groups"]["k"]["true"]["metrics"]["judge"]["value"]) == (2, 0.5)
    b = judged(tmp_path / "b", verdicts | {"b": "yes"})
    assert "judge: A 0.375, B 0.625, B - A +0.250" in invoke("compare", a.output, b.output).stdout
    assert "judge: 0.500" in invoke("score", a.output, "evaluation.verdicts={hard to say: 1}").stdout


@pytest.mark.parametrize(
    ("reply", "fields", "value"),
    [
        ("**Correct**", [], 1),
        ("**Correct**.", [], 1),
        ('{"ok": true}.', ["ok"], 1),
        ("4", [], 4),
        ('{"a": {"ok": false}}', ["a", "ok"], 0),
        ("nan", [], None),
        ("4 of 5", [], None),
    ],
)
def test_verdicts(reply, fields, value):
    assert verdict_in(reply, fields, {}) == value


def test_another_runs_output_is_judged_without_generating_it_again(tmp_path):
    picture(0, (7, 5)).save(tmp_path / "a.png")
    rows = [{"id": key, "question": key, "image": "a.png"} for key in ("yes", "no", "fail")]
    run_scripted(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows), output=tmp_path / "first")
    sections = {"steps": [step("judge", "{{ response }}")], "evaluation": {"metrics": "judge"}}
    result, asked = run_scripted(tmp_path, tmp_path / "first", **sections)
    assert (asked, result.scores, result.failed) == (["no", "yes"], {"judge": 1 / 3}, 1)
    sections = {
        "steps": [step("judge", "1")],
        "evaluation": {"metrics": ["judge", "exact_match"], "reference": "question"},
    }
    for part in range(2):
        run_scripted(tmp_path, tmp_path / "rows.jsonl", input={"shard": f"{part}/2"}, output=tmp_path / f"parts/{part}")
    result, _ = run_scripted(tmp_path, tmp_path / "parts", output=tmp_path / "both", **sections)
    assert result.scores == {"judge": 2 / 3, "exact_match": 2 / 3}
    assert stored(tmp_path / "out/judge")["no"]["image_info"][0]["width"] == 7


def test_the_majority_and_pass_at_k_beside_a_count_of_all_draws(tmp_path):
    samples = {"a": "cat Cat. dog hen", "b": "dog dog cat hen", "c": "hen hen dog cow"}
    path = write_jsonl(
        tmp_path / "rows.jsonl", [{"id": k, "question": text, "ref": "cat"} for k, text in samples.items()]
    )
    evaluation = {"reference": "ref", "metrics": ["majority_vote", "pass@1", "pass@2"]}
    result, _ = run_scripted(tmp_path, path, generation={"n": 4}, evaluation=evaluation)
    right = [["cat" in word.lower() for word in text.split()] for text in samples.values()]
    passes = {f"pass@{k}": fmean(fmean(map(any, combinations(row, k))) for row in right) for k in (1, 2)}
    assert result.scores == pytest.approx({"majority_vote": 1 / 3} | passes)
    assert (stored(tmp_path / "out")["b"]["responses"], replies(tmp_path / "out")["b"]) == (samples["b"].split(), "dog")
    with pytest.raises(UsageError, match=r"pass@5 needs generation\.n of 5"):
        score(open_outputs(result.output), EvaluationOptions(reference="ref", metrics="pass@5"))


def test_a_structured_reply_is_scored_field_by_field(tmp_path):
    reference = {"shop": "Ann's", "sum": {"total": 12, "tip": None}}
    rows = [{"id": key, "question": "q", "ref": json.dumps(reference) if key == "b" else reference} for key in "abc"]
    given = {"a": '{"sum": {"total": 12.0}, "shop": "ann\'s"}', "b": '{"shop": "Bob", "sum": {"total": 12}}', "c": "{"}
    output = write_output(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", given)
    scores = score(output, EvaluationOptions(reference="ref", metrics="exact_match"))
    by_field = {"exact_match/shop": 1 / 3, "exact_match/sum.total": 2 / 3, "exact_match/sum.tip": 2 / 3}
    assert {name: one.value for name, one in scores.metrics.items()} == pytest.approx({"exact_match": 5 / 9} | by_field)
    assert (scores.counts.unreadable, "are no JSON object" in scores.notices[0]) == (1, True)


def test_a_metric_in_a_file_gets_the_row_and_its_exception_leaves_that_row_out(tmp_path):
    (tmp_path / "mine.py").write_text("def share(row, *, response):\n    return len(response) / row['n']\n")
    path = write_jsonl(tmp_path / "rows.jsonl", [{"id": n, "question": "ab", "n": n} for n in (0, 4)])
    name = f"{tmp_path}/mine.py:share"
    assert run_scripted(tmp_path, path, evaluation={"metrics": name})[0].scores == {name: 0.5}
    assert "mine.py:2: return len(response) / row['n']" in (tmp_path / "out/scores.json").read_text()


def test_scoring_in_chunks_and_bags_gives_the_same_values_and_like_intervals(tmp_path, monkeypatch):
    rows = [{"id": n, "question": "ab"[n * n % 7 < 3], "ref": "a", "k": n % 2} for n in range(900)]
    evaluation = {"reference": "ref", "metrics": ["exact_match", "bleu"], "group_by": "k"}
    result, _ = run_scripted(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows), evaluation=evaluation)
    whole = score(
        open_outputs(result.output), options := EvaluationOptions(**manifest(result.output)["config"]["evaluation"])
    )
    monkeypatch.setattr(cases, "CHUNK", 64)
    monkeypatch.setattr(intervals, "_MOST_BAGS", 301)
    chunked = score(open_outputs(result.output), options)
    for one, other in ((whole, chunked), (whole.groups["k"]["1"], chunked.groups["k"]["1"])):
        first, second = one.metrics["exact_match"], other.metrics["exact_match"]
        assert (second.value, second.n, second.low) == (
            pytest.approx(first.value),
            first.n,
            pytest.approx(first.low, abs=0.02),
        )


def test_two_unscored_runs_stand_side_by_side(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"id": key, "question": "q"} for key in "abc"])
    a, b = (write_output(path, tmp_path / name, given) for name, given in (("a", {"b": "cat"}), ("b", {"c": None})))
    lines = [" ".join(line.split()) for line in invoke("compare", a, b).stdout.splitlines()]
    assert lines[2:7] == [
        "Of 3 row(s) in both, 1 have the same reply and 2 another.",
        *["b", "cat | a reply", "c", "a reply | [failed: planted]"],
    ]
