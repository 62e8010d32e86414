"""Keys that only some engines honour."""

import pytest

from pipeline.config.engine_keys import KEYS
from pipeline.config.loading import load_config
from stages.core.errors import UsageError
from tests.support.models.chats import PHOTOS

KEY = "sk-hunter2"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.engine=openai"], "model.base_url is required"),
        (
            ["model.engine=openai", "generation.top_k=5", "prompt.raw=x"],
            "does not support prompt.raw, generation.top_k",
        ),
        (
            ["model.engine=openai", "generation.stop_on_repetition=true"],
            "does not support generation.stop_on_repetition",
        ),
        (["model.engine=openai", "generation.second_try.top_k=5"], "does not support generation.second_try.top_k"),
        (["model.base_url=http://localhost"], "^model.engine is transformers, which does not support model.base_url$"),
        (["model.engine=vllm", "resources.prefix_cache_gb=0"], "does not support resources.prefix_cache_gb"),
        (["model.engine=vllm", f"model.engine_args.hf_token={KEY}"], "use HF_TOKEN"),
        ([f"model.api_key_env={KEY}"], "not the key itself"),
        (["generation.second_try.temp=1"], "did you mean generation.second_try.temperature"),
    ],
)
def test_what_an_engine_cannot_honour_is_refused_by_name(settings, message):
    with pytest.raises(UsageError, match=message) as caught:
        load_config(["input.path=in", "model.name=m", "output.path=out", *settings])
    assert KEY not in str(caught.value)


def test_the_docs_name_every_key_that_only_some_engines_take():
    page = (PHOTOS.parent.parent / "docs/engines.md").read_text()
    assert [key for key in KEYS if f"{key.rpartition('.')[2]}`" not in page] == []
