import subprocess
import sys

import pytest

from pipeline.config.loading import load_config
from stages.core.errors import UsageError
from tests.support.paths import ROOT

REQUIRED = ["input.path=in", "model.name=m", "output.path=out"]


@pytest.mark.parametrize(
    "text", ["{{ question }}", "Question: what is #1 here?", "no", "007", "[INST] hi", "a=b", "'It' and 'that'", "- x"]
)
def test_a_prompt_on_the_command_line_is_taken_as_typed(text):
    assert load_config([*REQUIRED, f"prompt.user={text}"]).prompt.user == text


def test_other_overrides_are_yaml():
    overrides = ["generation.stop=[a, '\"']", "model.processor.size={longest_edge: 512}", "input.path=[a, b]"]
    config = load_config([*REQUIRED, *overrides, 'prompt.system="a\\nb"', "generation.temperature=1e-1"])
    assert config.generation.stop == ("a", '"')
    assert config.model.processor == {"size": {"longest_edge": 512}}
    assert config.input.paths == ["a", "b"]
    assert config.prompt.system == "a\nb"
    assert config.generation.temperature == 0.1


def test_overrides_go_on_top_of_the_file():
    config = load_config([str(ROOT / "configs/caption.yaml"), "generation.seed=3"])
    assert (config.generation.seed, config.generation.max_new_tokens) == (3, 64)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_load(path):
    assert load_config([str(path)]).model.name


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generation.max_tokens=3", "did you mean generation.max_new_tokens"),
        ("modle.name=x", "did you mean model"),
        ("model.temperature=1", "did you mean generation.temperature"),
        ("generation.top_p=2", "generation.top_p: must be less than or equal to 1"),
        ("prompt.user={{ oops", "prompt.user: is not valid Jinja"),
        ("pan_and_scan=true", "pan_and_scan is a section, with the keys pan_and_scan.enabled"),
        ("stray", "expected key=value"),
    ],
)
def test_a_mistake_is_named_in_one_line(override, message):
    with pytest.raises(UsageError, match=message) as caught:
        load_config([*REQUIRED, override])
    assert "\n" not in str(caught.value)


def test_every_missing_key_is_named():
    with pytest.raises(UsageError) as caught:
        load_config([])
    assert str(caught.value) == "input.path is required; model.name is required; output.path is required"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt:\n  user: {{ question }}\n", "line 2: text that starts with {{ needs quotes"),
        ("prompt:\n  user: a\nprompt:\n  system: b\n", "line 3: the key prompt appears twice"),
        ("prompt:\n\tuser: a\n", "line 2.*indents are spaces"),
        ("prompt:\n  user: no\n", "prompt.user.*put it in quotes"),
        ("- a\n", "must hold sections"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, content, message):
    (tmp_path / "job.yaml").write_text(content)
    with pytest.raises(UsageError, match=message):
        load_config([str(tmp_path / "job.yaml"), *REQUIRED])


def test_the_command_line_starts_without_the_heavy_libraries():
    code = "import sys, pipeline.cli.app; print({'torch', 'transformers', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_key_that_holds_a_mapping_takes_one_on_the_command_line():
    config = load_config(["input.path=x", "output.path=y", "model.name=z", "model.processor={do_resize: false}"])
    assert config.model.processor == {"do_resize": False}
