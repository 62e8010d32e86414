"""A pytest plugin for `make gpu-check`, which puts every test's engine on the GPU. The oracle stays on the CPU."""

from dataclasses import replace

import pytest
import torch

from stages.engines.transformers import start


def pytest_configure():
    if not torch.cuda.is_available():
        raise pytest.UsageError("tests.support.models.gpu: torch finds no GPU")
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    load = start.start_engine

    def load_on_the_gpu(settings, placement, *rest):
        model = settings.model
        model = model.model_copy(update={"dtype": "float32"}) if model.dtype == "auto" else model
        settings = replace(
            settings, model=model, resources=settings.resources.model_copy(update={"gpus_per_engine": 0.02})
        )
        return load(settings, placement._replace(gpu=True), *rest)

    monkeypatch.setattr(start, "start_engine", load_on_the_gpu)
