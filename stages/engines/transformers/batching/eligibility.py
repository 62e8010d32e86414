"""Finds out whether the fast path can serve a model."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.core.errors import first_line
from stages.core.generation import GenerationOptions
from stages.core.meter import Meter
from stages.core.request import Request
from stages.engines.options import EngineOptions
from stages.engines.transformers import internals
from stages.engines.transformers.batching import cuda_graphs
from stages.engines.transformers.batching.runner import Runner
from stages.engines.transformers.batching.sequence import Sequence
from stages.engines.transformers.model import attention
from stages.engines.transformers.model.attention import UnsupportedError
from stages.engines.transformers.model.memory_budget import MemoryBudget

# Settings of a checkpoint's that change `generate`'s greedy choice, and that our sampler does not apply.
_GENERATE_ONLY = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "suppress_tokens",
)
_PROBE_LENGTH = 8


def fast_runner(model: Any, options: EngineOptions, meter: Meter) -> Runner:
    """Switches the model to our attention, or raises `UnsupportedError` and leaves it as it was."""
    _check_config(model)
    ids = list(range(20, 20 + _PROBE_LENGTH))
    takes = inspect.signature(model.forward).parameters
    extras = {name: np.zeros(len(ids), np.int64) for name in ("token_type_ids", "mm_token_type_ids") if name in takes}
    before = internals.text_attention(model)
    try:
        inputs = {
            name: torch.tensor(row, device=model.device)[None] for name, row in {"input_ids": ids, **extras}.items()
        }
        expected = model(**inputs, use_cache=False).logits[0, -1]
        model.set_attn_implementation({"text_config": attention.NAME})
        runner = Runner(model, MemoryBudget.of(options, model.device), meter)
        if runner.capacity >= len(ids) and not close(_in_steps(runner, ids, extras), expected):
            raise UnsupportedError("its logits over our cache differ from its own")
    except (UnsupportedError, AttributeError, TypeError, ValueError, RuntimeError, IndexError, KeyError) as error:
        model.set_attn_implementation({"text_config": before})
        raise UnsupportedError(first_line(error)) from error
    if has_fused_attention(runner.device) and runner.capacity >= len(ids):

        def check() -> None:
            if not close(_in_steps(runner, ids, extras), expected):
                raise RuntimeError("its logits differ from the model's own")

        _speed_up(runner, options, expected, check, meter)
    return runner


def has_fused_attention(device: torch.device) -> bool:
    return device.type == "cuda"


def _speed_up(runner: Runner, options: EngineOptions, logits: Tensor, check: Callable[[], None], meter: Meter) -> None:
    """Turns on the fused kernel and then the graphs, each only if it builds and passes the check."""
    try:
        runner.fused = import_module("stages.engines.transformers.model.fused_attention")
        check()
    except Exception as error:  # Triton, its compilers and the system's C compiler each have errors of their own
        runner.fused = None
        meter.notice(
            f"Attention runs without its Triton kernel or CUDA graphs, and so far more slowly: {first_line(error)}"
        )
        return
    if options.cuda_graphs and (capture := cuda_graphs.capture_for(runner.device)):
        try:
            buffer = logits.new_empty(options.batch_limit(gpu=True), len(logits))
            runner.graphs = cuda_graphs.Graphs(runner.fused_step, capture, runner.filler_state(), buffer)
            check()
        except RuntimeError as error:
            runner.graphs = None
            meter.notice(f"The decode step runs without a CUDA graph, and so more slowly: {first_line(error)}.")


def close(logits: Tensor, expected: Tensor) -> bool:
    """Whether two ways to the same logits differ by rounding alone."""
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    return bool((logits.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _check_config(model: Any) -> None:
    text = model.config.get_text_config()
    if len({weight.device for weight in model.parameters()}) > 1:
        raise UnsupportedError("its layers lie on several devices")
    if model.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    if others := set(getattr(text, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has layers of type {', '.join(sorted(others))}")
    if not {"mm_encoder_outputs", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys():
        raise UnsupportedError("its forward takes no ready image features")
    if any(kind in str(getattr(text, "rope_parameters", "")) for kind in ("'dynamic'", "'longrope'")):
        raise UnsupportedError("its rotary positions depend on the longest row of a batch")
    if settings := [name for name in _GENERATE_ONLY if getattr(model.generation_config, name, None)]:
        raise UnsupportedError(f"its generation config sets {', '.join(settings)}")


def _in_steps(runner: Runner, ids: list[int], extras: dict[str, Any]) -> Tensor:
    """The last logits, by way of a prefill, a prefill on top of that, and a decode step."""
    sequence = Sequence(Request("", ids, GenerationOptions()), slot=0)
    for end in (len(ids) // 2, len(ids) - 1):
        token_inputs = {name: row[:end] for name, row in extras.items()}
        sequence.request = Request("", ids[:end], GenerationOptions(), token_inputs=token_inputs)
        runner.prefill([sequence], len(ids))
        sequence.stored = end
    sequence.tokens = ids[-1:]
    logits = runner.decode([sequence], len(ids))[0]
    runner.wipe(sequence, len(ids))
    return logits
