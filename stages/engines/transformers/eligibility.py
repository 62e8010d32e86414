"""Finds out whether the fast path can serve a model."""

import inspect
from typing import Any

import numpy as np
import torch

from stages.engines.options import EngineOptions, GenerationOptions
from stages.engines.request import Request
from stages.engines.transformers import attention, graphs
from stages.engines.transformers.attention import UnsupportedError
from stages.engines.transformers.budget import Budget
from stages.engines.transformers.runner import Runner
from stages.engines.transformers.sequence import Sequence
from stages.engines.transformers.tiles import to_device
from stages.errors import first_line
from stages.meter import Meter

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
    before = model.config.get_text_config()._attn_implementation
    try:
        inputs = {
            name: torch.tensor(row, device=model.device)[None] for name, row in {"input_ids": ids, **extras}.items()
        }
        expected = model(**inputs, use_cache=False).logits[0, -1]
        model.set_attn_implementation({"text_config": attention.NAME})
        runner = Runner(model, Budget.of(options, model.device), meter)
        if runner.capacity >= len(ids) and not close(_in_steps(runner, ids, extras), expected):
            raise UnsupportedError("its logits over our cache differ from its own")
    except (UnsupportedError, AttributeError, TypeError, ValueError, RuntimeError, IndexError, KeyError) as error:
        model.set_attn_implementation({"text_config": before})
        raise UnsupportedError(first_line(error)) from error
    if options.cuda_graphs and (capture := graphs.capture_for(runner.device)):
        rows = options.batch_limit(gpu=runner.device.type == "cuda")
        runner.graphs = _checked_graphs(runner, capture, ids, expected.new_empty(rows, len(expected)), meter)
    return runner


def _checked_graphs(
    runner: Runner, capture: graphs.Capture, ids: list[int], logits: torch.Tensor, meter: Meter
) -> graphs.Graphs | None:
    """Captures the step at a prompt's first token, and compares its replay at each later one with the eager step."""
    replayed = graphs.Graphs(runner.step, capture, runner.capacity, logits)
    try:
        for index, token in enumerate(ids):
            state = np.array([[token], [index], *[[index]] * runner.position_axes])
            from_graph = replayed(state, len(ids)).clone()
            eager = runner.step(to_device(state, runner.device), len(ids), [attention.Band(0, 1, index + 1)])
            if not close(from_graph, eager):
                raise RuntimeError("its logits differ from the eager step's")
    except RuntimeError as error:
        meter.notice(f"The decode step runs without a CUDA graph, and so more slowly: {first_line(error)}.")
        return None
    return replayed


def close(logits: torch.Tensor, expected: torch.Tensor) -> bool:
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


def _in_steps(runner: Runner, ids: list[int], extras: dict[str, Any]) -> torch.Tensor:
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
