"""Finds a model's layer specs by watching one forward pass, so that no architecture is known by name."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.core.request import Array
from stages.engines.transformers.attention import hooks
from stages.engines.transformers.attention.hooks import Call
from stages.engines.transformers.attention.layer_specs import (
    AttentionWindow,
    Bidirectional,
    Layer,
    LayerSpecs,
    UnsupportedError,
)
from stages.engines.transformers.model.row_states import RowStates

TYPES = np.array([0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 0])  # text with two images
_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")


def cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def trace_layers(model: Any, states: RowStates) -> tuple[LayerSpecs, dict[Any, bool]]:
    """Also returns the modules that keep a state, and of each whether it is an indexer. The hooks must be installed."""
    calls: list[Call] = []

    def note(_: int, call: Call) -> Tensor:
        calls.append(call)
        return call.query.new_zeros(*call.query.shape[:2], call.value.shape[2])

    types = {name: TYPES for name in _TYPE_INPUTS if name in inspect.signature(model.forward).parameters}
    inputs = {name: torch.tensor(row, device=model.device)[None] for name, row in types.items()}
    ids = torch.arange(20, 20 + len(TYPES), device=model.device)[None]
    states.lend(ids.new_zeros(1), fresh=True)
    with hooks.during(note, make_mask=_make_mask), _watching(model, states) as modules:
        model(input_ids=ids, **inputs, **{cache_argument(model): states}, use_cache=True)
    if not calls:
        raise UnsupportedError("it does not use transformers' attention interface")
    masks = [_mask_of(call) for call in calls]
    kinds = getattr(model.config.get_text_config(), "layer_types", None)
    for bidirectional in (None, *(Bidirectional(*choice) for choice in product(types, (1, 0), (False, True)))):
        reaches = [_reach(call, mask, kinds, bidirectional) for call, mask in zip(calls, masks, strict=True)]
        if None not in reaches:
            layers = tuple(_layer(call, reach, calls) for call, reach in zip(calls, reaches, strict=True) if reach)
            sparse, biased = (any(getattr(call, term) is not None for call in calls) for term in ("picked", "bias"))
            return LayerSpecs(layers, bidirectional, sparse, biased), modules
    raise UnsupportedError("its attention mask is of a kind that the engine does not know")


def _layer(call: Call, reach: AttentionWindow, calls: list[Call]) -> Layer:
    source = next(n for n, other in enumerate(calls) if _same(other.key, call.key) and _same(other.value, call.value))
    return Layer(reach, call.key.shape[1], call.key.shape[2], call.value.shape[2], source)


def _same(one: Tensor, other: Tensor) -> bool:
    same_start = bool(one.storage_offset() == other.storage_offset())
    return same_start and one.untyped_storage() is other.untyped_storage()


def _make_mask(*, mask_function: Any, device: torch.device, local_size: int | None = None, **_: Any) -> Tensor:
    """In place of True, the mask holds 1 more than the length of its window."""
    index = torch.arange(len(TYPES), device=device)
    zero = index.new_zeros(1, 1)
    return mask_function(zero, zero, index[:, None], index[None])[None, None] * (1 + (local_size or 0))


def _mask_of(call: Call) -> Array:
    if call.picked is not None:
        return np.tri(len(TYPES), dtype=int)
    if not isinstance(call.mask, Tensor) or call.mask.dtype != torch.long:
        raise UnsupportedError("it does not use transformers' common masks")
    return np.array(call.mask[0, 0].tolist())


def _reach(
    call: Call, mask: Array, kinds: list[str] | None, bidirectional: Bidirectional | None
) -> AttentionWindow | None:
    """The reach that gives this mask. The window, which may be longer than the trace, is as the model states it."""
    kind = kinds[call.module.layer_idx] if kinds else ""
    built_in = int(mask.max()) - 1  # then bidirectional spans are laid over the window
    plain = AttentionWindow(
        built_in or call.window or 0, kind == "chunked_attention", kind == "reference_sliding_attention"
    )
    index = np.arange(len(TYPES))
    bounds = (
        bidirectional.bounds({bidirectional.input: TYPES}, len(TYPES))
        if bidirectional
        else np.stack([index, index + 1])
    )
    for reach in (plain, plain._replace(bidirectional=True, bidirectional_passes_window=bool(built_in))):
        starts, ends, _ = (row[:, None] for row in reach.ranges(index, bounds, np.array(len(TYPES))))
        if np.array_equal(mask > 0, (index >= starts) & ((index <= index[:, None]) | (ends == ends.T))):
            return reach
    return None


@contextmanager
def _watching(model: Any, states: RowStates) -> Iterator[dict[Any, bool]]:
    """Notes the modules that were given the cache and are the first to return after a state was updated."""
    found: dict[Any, bool] = {}

    def leave(module: Any, given: tuple[Any, ...], named: dict[str, Any], _: Any) -> None:
        if any(value is states for value in (*given, *named.values())) and (kinds := states.take_back()):
            for inner in module.modules():
                found.pop(inner, None)
            found[module] = "indexer" in kinds

    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        yield found
