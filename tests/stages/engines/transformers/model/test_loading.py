"""Loading a checkpoint."""

import pytest
import torch
from transformers import core_model_loading

from stages.core.meter import Meter
from stages.engines.checkpoint import Checkpoint
from stages.engines.transformers.model.loading import choose_dtype, load_model
from tests.support.models import oracle
from tests.support.models.harness import Harness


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


def test_each_weight_is_read_straight_onto_the_device(gemma, monkeypatch):
    read, places = core_model_loading._materialize_copy, set()

    def watched(*given, **named):
        places.add((tensor := read(*given, **named)).device.type)
        return tensor

    monkeypatch.setattr(core_model_loading, "_materialize_copy", watched)
    model = load_model(Checkpoint(gemma), "float16", torch.device("meta"), 1, Meter())
    assert places == {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"meta"}


def test_no_layer_is_swapped_for_a_kernel_from_the_hub(gemma):
    assert not load_model(Checkpoint(gemma), "auto", torch.device("cpu"), 1, Meter()).use_kernels
