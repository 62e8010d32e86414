"""A pytest plugin, `-p tests.support.gpu`, that puts every test's engine on the GPU. The oracle stays on the CPU."""

import pytest
import torch

from stages.engines.transformers.engine import Engine


def pytest_configure():
    if not torch.cuda.is_available():
        raise pytest.UsageError("tests.support.gpu: torch finds no GPU")
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    load = Engine.load

    def load_on_the_gpu(checkpoint, model, options, _gpu, meter):
        model = model.model_copy(update={"dtype": "float32"}) if model.dtype == "auto" else model
        return load(checkpoint, model, options.model_copy(update={"gpus_per_engine": 0.02}), True, meter)

    monkeypatch.setattr(Engine, "load", load_on_the_gpu)
