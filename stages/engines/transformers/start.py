"""Loads the model, and starts the engine on it."""

import torch
import transformers

from stages.core.errors import UsageError
from stages.core.meter import Meter
from stages.core.request import Request
from stages.engines.build import EngineSettings, Placement
from stages.engines.transformers.engine import Engine
from stages.engines.transformers.fallback import padded_inputs
from stages.engines.transformers.kernels import quantization
from stages.engines.transformers.model.loading import load_config, load_model, load_tokenizer, own_class


def start_engine(settings: EngineSettings, placement: Placement, probe: Request | None, meter: Meter) -> Engine:
    """Quantizing needs a `probe`."""
    if not own_class(settings.checkpoint, config := load_config(settings.checkpoint)):
        _check_generates(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)])
    options = settings.resources.model_copy(update={"engine_threads": placement.threads})
    device = torch.device("cuda", torch.cuda.current_device()) if placement.gpu else torch.device("cpu")
    if mode := settings.model.quantization:
        quantization.check_device(mode, device)
    gpus = int(options.gpus_per_engine or 1) if placement.gpu else 1
    model = load_model(settings.checkpoint, settings.model.dtype, device, gpus, meter)
    _check_generates(type(model))
    if mode and probe:
        inputs = padded_inputs([probe], model, 0)
        with meter.phase("quantizing the weights"):
            quantization.quantize(model, mode, lambda: model.generate(**inputs, max_new_tokens=1), meter)
    return Engine(model, load_tokenizer(settings.checkpoint), options, meter)


def _check_generates(model_class: type) -> None:
    if not issubclass(model_class, transformers.GenerationMixin):
        raise UsageError(f"model.name: {model_class.__name__} does not generate a reply token by token")
