"""Attention over our KV cache, registered with transformers in place of the language model's own.

The model runs with its cache off and hands each layer's new keys and values to `_attend`, which passes them to the
step that is under way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

NAME = "panscan"


class UnsupportedError(Exception):
    """The model cannot run on the fast path."""


@dataclass(eq=False)
class MaskRule:
    """The model's own mask, left as a function of (batch, head, query index, key index)."""

    allows: Callable[[Any, Any, Tensor, Tensor], Tensor]


class Call(NamedTuple):
    layer: int
    query: Tensor  # [batch, heads, tokens, dim]
    key: Tensor  # [batch, kv heads, tokens, dim]
    value: Tensor
    rule: MaskRule
    scale: float | None
    window: int | None


class Step(Protocol):
    def attend(self, call: Call) -> Tensor:
        """Returns [batch, tokens, heads, dim]."""


_step: ContextVar[Step] = ContextVar("step")


@contextmanager
def during(step: Step) -> Iterator[None]:
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias", "indices")):
        raise UnsupportedError("its attention has terms beyond the plain product")
    if not isinstance(mask, MaskRule) or getattr(module, "layer_idx", None) is None:
        raise UnsupportedError("it does not use transformers' common masks")
    call = Call(module.layer_idx, query, key, value, mask, options.get("scaling"), options.get("sliding_window"))
    return _step.get().attend(call), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, lambda *, mask_function, **_: MaskRule(mask_function))


class Survey:
    """A step that only notes the shapes that the cache must hold."""

    def __init__(self) -> None:
        self.layers: list[int] = []
        self.shapes: set[tuple[int, int]] = set()

    def attend(self, call: Call) -> Tensor:
        self.layers.append(call.layer)
        self.shapes |= {(tensor.shape[1], tensor.shape[3]) for tensor in (call.key, call.value)}
        return call.query.new_zeros(*call.query.transpose(1, 2).shape[:3], call.value.shape[3])


class Segment(NamedTuple):
    """One sequence's share of a packed prefill."""

    offset: int  # of its first new token, in the pack
    length: int  # new tokens
    base: int  # where its slot starts in the cache
    past: int  # tokens already in the slot


class Prefill:
    """The new tokens of several sequences, end to end in one row with no padding."""

    def __init__(self, cache: Tensor, segments: list[Segment], targets: Tensor) -> None:
        self._cache = cache  # [layers, 2, capacity, kv heads, dim]
        self._segments = segments
        self._targets = targets  # [tokens]: each one's place in the cache
        self._masks: dict[tuple[MaskRule, int | None], list[Tensor | None]] = {}

    def attend(self, call: Call) -> Tensor:
        keys, values = _store(self._cache[call.layer], self._targets, call)
        kind = call.rule, call.window
        if kind not in self._masks:
            self._masks[kind] = [self._mask(segment, *kind) for segment in self._segments]
        outputs = []
        for segment, mask in zip(self._segments, self._masks[kind], strict=True):
            seen = slice(segment.base, segment.base + segment.past + segment.length)
            query = call.query[:, :, segment.offset : segment.offset + segment.length]
            key, value = (tensor[None, seen].transpose(1, 2) for tensor in (keys, values))
            if mask is not None and query.is_cuda:  # the fused kernel that takes a mask wants a key for each head
                key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
            output = scaled_dot_product_attention(
                query,
                key,
                value,
                mask,
                is_causal=mask is None,
                scale=call.scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _mask(self, segment: Segment, rule: MaskRule, window: int | None) -> Tensor | None:
        """[new tokens, past and new tokens], or None for the plain causal mask."""
        if rule.allows is causal_mask_function and not segment.past:
            return None
        device = self._targets.device
        new = torch.arange(segment.length, device=device)
        zero = new.new_zeros(1, 1)
        among_new = rule.allows(zero, zero, segment.offset + new[:, None], segment.offset + new[None])
        distance = segment.past + new[:, None] - torch.arange(segment.past, device=device)
        return torch.cat([distance < (window or segment.past + segment.length), among_new], dim=1)


class Band(NamedTuple):
    """Neighbouring slots that a decode step reads to one length."""

    start: int
    end: int
    length: int


def bands_for(lengths: list[int], slack: float) -> list[Band]:
    """Starts a new band wherever joining a row to the last would add over `slack` tokens of padding."""
    bands = [Band(0, 1, lengths[0])]
    for row, length in enumerate(lengths[1:], 1):
        start, _, longest = bands[-1]
        if max(longest - length, (length - longest) * (row - start)) > slack:
            bands.append(Band(row, row + 1, length))
        else:
            bands[-1] = Band(start, row + 1, max(longest, length))
    return bands


class Decode:
    """One new token for each of the first slots. Given the bands, no shape depends on the data."""

    def __init__(self, cache: Tensor, width: int, stored: Tensor, bands: list[Band]) -> None:
        self._cache = cache
        self._width = width
        self._stored = stored  # [rows]: tokens in each slot, and so the new token's index
        self._targets = torch.arange(len(stored), device=stored.device) * width + stored
        self._bands = bands
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, call: Call) -> Tensor:
        rows, heads, _, dim = call.query.shape
        keys, values = (
            tensor[: rows * self._width]
            .unflatten(0, (rows, self._width))
            .transpose(1, 2)  # [rows, kv heads, width, dim]
            for tensor in _store(self._cache[call.layer], self._targets, call)
        )
        if call.window not in self._masks:
            self._masks[call.window] = [self._mask(band, call.window) for band in self._bands]
        # The heads that share a key go in as that many queries, so each key is read once.
        query = call.query.reshape(rows, keys.shape[1], -1, dim)
        outputs = [
            scaled_dot_product_attention(
                query[start:end], keys[start:end, :, :length], values[start:end, :, :length], mask, scale=call.scale
            )
            for (start, end, length), mask in zip(self._bands, self._masks[call.window], strict=True)
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).reshape(rows, 1, heads, dim)

    def _mask(self, band: Band, window: int | None) -> Tensor:
        """[rows, 1, 1, length], to be added to the scores."""
        distance = self._stored[band.start : band.end, None] - torch.arange(band.length, device=self._stored.device)
        hidden = (distance < 0) | (distance >= (window or band.length))
        return self._cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None, None]


def _store(layer: Tensor, targets: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    keys, values = layer  # [capacity, kv heads, dim] each
    keys[targets] = call.key.transpose(1, 2).flatten(0, 1).to(keys.dtype)
    values[targets] = call.value.transpose(1, 2).flatten(0, 1).to(values.dtype)
    return keys, values
