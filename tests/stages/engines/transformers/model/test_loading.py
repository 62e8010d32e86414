"""Loading a checkpoint."""

import pytest
import torch

from stages.core.meter import Meter
from stages.engines.transformers.model.loading import choose_dtype, load_model
from tests.support import oracle
from tests.support.harness import Harness


@pytest.fixture(scope="module")
def gemma(checkpoint):
    return checkpoint("gemma3")


def test_auto_picks_a_dtype_that_the_device_runs_well(tmp_path, gemma, monkeypatch):
    type(model := oracle.model(gemma)).from_pretrained(gemma, dtype=torch.bfloat16).save_pretrained(tmp_path)
    checkpoint = Harness(gemma).job.engine_settings.checkpoint
    assert load_model(type(checkpoint)(str(tmp_path)), "auto", model.device, 1, Meter()).dtype == torch.float32
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert choose_dtype("auto", gpu, "gemma3") == torch.bfloat16
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert (choose_dtype("auto", gpu, "gemma3"), choose_dtype("auto", gpu, "llava")) == (torch.float32, torch.float16)
