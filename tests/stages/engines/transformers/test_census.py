"""From the census, one architecture for each mechanism. `make census` runs them all."""

import json

import pyarrow.parquet as pq
import pytest

import pipeline
from stages.engines.transformers.attention.layer_specs import AttentionWindow
from tests.support import architectures
from tests.support.models import oracle
from tests.support.models.census import examine
from tests.support.models.chats import image, picture, turn
from tests.support.models.harness import make_config

pytestmark = pytest.mark.long

MECHANISMS = {
    "gemma4": {"sliding windows", "bidirectional spans", "shared keys", "mixed shapes", "whole-row images"},
    "llama4": {"chunked windows", "experts"},
    "qwen3_5_moe": {"row states", "experts"},
    "lfm2_vl": {"row states"},  # of convolutions alone
    "paligemma": {"soft cap", "bidirectional spans"},  # over the whole prompt
    "molmo2": {"bidirectional spans"},  # across the text between images
    "hy_v4_vl": {"sparse attention"},  # with sinks
    "qwen4_exp": {"sparse attention", "row states"},  # whose first state is not zero
    "inkling2": {"position bias"},
    "unlimited_ocr": {"sliding windows"},  # that keep the prompt
    "ovis2_5": set(),  # takes only whole images
    "granite_docling": set(),  # sets its tower's outputs out of order
}
FAMILIES = ["gemma3", "gemma4", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "internvl", "mistral3", "llama4"]
FAMILIES += ["llava_next", "glm4v", "glm_ocr", "got_ocr2", "deepseek_ocr2", "paddleocr_vl", "lighton_ocr", "hunyuan_vl"]


@pytest.mark.parametrize("model_type", MECHANISMS)
def test_a_mechanism_is_on_the_fast_path_and_equal_to_generate(checkpoint, model_type):
    outcome = examine(model_type, checkpoint(model_type))
    assert (outcome.path, outcome.reason) == ("fast", "")
    assert MECHANISMS[model_type] <= set(outcome.traits)


def test_what_the_fast_path_cannot_serve_is_equal_too_and_says_why(checkpoint):
    assert examine("mllama", checkpoint("mllama"))[:2] == ("fallback", "its forward takes no ready image features")


def test_the_census_catches_a_window_that_is_wrong_only_in_long_rows(checkpoint, monkeypatch):
    def one_short(self, index, *rest, ranges=AttentionWindow.ranges):
        starts, *others = ranges(self, index, *rest)
        return [starts + (index > 40) * bool(self.window), *others]

    monkeypatch.setattr(AttentionWindow, "ranges", one_short)
    with pytest.raises(AssertionError, match="differ"):
        examine("gemma3", checkpoint("gemma3"))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_goes_from_files_to_parquet_with_the_tokens_of_generate(checkpoint, tmp_path, model_type):
    name, pictures = checkpoint(model_type), [picture(1), picture(2, (61, 190))]
    with open(tmp_path / "rows.jsonl", "w") as rows:
        for number, pixels in enumerate(pictures):
            pixels.save(tmp_path / f"{number}.png")
            print(json.dumps({"id": str(number), "image": f"{number}.png", "question": "what is this"}), file=rows)
    sections = {"generation": {"max_new_tokens": 4}, "output_": {"token_ids": True}, "resources": {"executor": "local"}}
    pipeline.run(make_config(name, tmp_path / "rows.jsonl", tmp_path / "out", **sections))
    results = pq.read_table(tmp_path / "out" / "data").sort_by("id")
    inputs = [oracle.inputs(name, [turn("user", image(pixels), "what is this")]) for pixels in pictures]
    assert results["prompt_token_ids"].to_pylist() == [one["input_ids"][0].tolist() for one in inputs]
    assert results["completion_token_ids"].to_pylist() == [oracle.completion(name, one, 4) for one in inputs]
    assert json.loads((tmp_path / "out" / "run.json").read_text())["counts"]["decode_steps"]  # on the fast path


def test_every_architecture_has_a_recipe_or_a_reason():
    assert set(architectures.NAMES) <= architectures.RECIPES.keys() | architectures.NOT_BUILT.keys()
