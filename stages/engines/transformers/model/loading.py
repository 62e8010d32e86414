"""Loads the parts of a checkpoint, and turns their failures into messages."""

from typing import Any

import torch
import transformers

from stages.core.errors import UsageError, first_line
from stages.engines.checkpoint import Checkpoint


def load_config(checkpoint: Checkpoint) -> Any:
    config = _load(transformers.AutoConfig, checkpoint, "config")
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise UsageError(f"model.name: {checkpoint.name} is a {config.model_type} model, not a vision-language model")
    return config


def load_processor(checkpoint: Checkpoint) -> Any:
    processor = _load(transformers.AutoProcessor, checkpoint, "processor")
    if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
        raise UsageError(f"model.name: {checkpoint.name} has no processor for images and text")
    return processor


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    return _load(transformers.AutoTokenizer, checkpoint, "tokenizer")


def load_model(checkpoint: Checkpoint, dtype: str, device: torch.device, gpus: int = 1) -> Any:
    chosen = choose_dtype(dtype, device, load_config(checkpoint).model_type)
    if gpus > 1 and not transformers.utils.is_accelerate_available():
        raise UsageError("resources.gpus_per_engine: one model on several GPUs needs panscan's `multi-gpu` extra")
    settings = {"dtype": chosen, "output_loading_info": True} | ({"device_map": "balanced"} if gpus > 1 else {})
    model, report = _load(transformers.AutoModelForImageTextToText, checkpoint, "weights", **settings)
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise UsageError(f"model.name: {checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}")
    return (model if gpus > 1 else model.to(device)).eval()


def choose_dtype(asked: str, device: torch.device, model_type: str) -> torch.dtype:
    if asked != "auto":
        return getattr(torch, asked)
    if device.type != "cuda":
        return torch.float32  # most CPUs only emulate the 16-bit types
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32 if "gemma" in model_type else torch.float16  # Gemma's activations overflow float16


def _load(auto_class: Any, checkpoint: Checkpoint, what: str, **arguments: Any) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        return auto_class.from_pretrained(
            checkpoint.name, revision=checkpoint.commit or "main", trust_remote_code=False, **arguments
        )
    except Exception as error:  # a damaged file raises its own reader's error
        raise UsageError(f"model.name: cannot load the {what} of {checkpoint.name}: {first_line(error)}") from error
