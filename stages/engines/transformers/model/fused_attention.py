"""The GPU's steps: they turn each layer's mask into ranges of the cache, for `triton_kernels`."""

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from stages.engines.transformers.model import triton_kernels
from stages.engines.transformers.model.attention import Call, MaskRule, Prefill, Segment
from stages.engines.transformers.model.transfer import to_device

_MASK_ROWS = 2048  # looked at in one go


class FusedDecode:
    """One new token for each row, end to end. No shape depends on the rows' lengths."""

    def __init__(self, cache: Tensor, bases: Tensor, targets: Tensor) -> None:
        self._cache = cache  # [layers, 2, capacity, kv heads, dim]
        self._bases = bases  # [tokens]: where each one's slot starts in the cache
        self._targets = targets  # [tokens]: each one's own place
        self._edges = torch.arange(len(targets) + 1, device=targets.device)
        self._ends = targets + 1
        self._starts: dict[int | None, Tensor] = {}

    def attend(self, call: Call) -> Tensor:
        if call.window not in self._starts:
            self._starts[call.window] = _starts(self._bases, self._targets, call.window)
        return _launch(call, self._cache, self._targets, self._edges, 1, self._starts[call.window], self._ends)


class FusedPrefill:
    """The new tokens of several rows, end to end."""

    def __init__(self, cache: Tensor, segments: list[Segment], targets: Tensor) -> None:
        self._cache = cache
        self._segments = segments
        self._targets = targets
        self._bases = to_device(np.repeat([s.base for s in segments], [s.length for s in segments]), targets.device)
        self._edges: dict[int, Tensor] = {}
        self._ranges: dict[tuple[MaskRule, int | None], tuple[Tensor, Tensor] | None] = {}
        self._plain = Prefill(cache, segments, targets)

    def attend(self, call: Call) -> Tensor:
        if (kind := (call.rule, call.window)) not in self._ranges:
            self._ranges[kind] = self._ranges_of(*kind)
        if (ranges := self._ranges[kind]) is None:
            return self._plain.attend(call)
        group, dim = call.query.shape[1] // call.key.shape[1], call.query.shape[3]
        if (size := triton_kernels.prefill_block_tokens(group, dim, call.query.itemsize)) not in self._edges:
            edges = [edge for s in self._segments for edge in range(s.offset, s.offset + s.length, size)]
            self._edges[size] = to_device(np.array([*edges, len(self._targets)]), self._targets.device)
        return _launch(call, self._cache, self._targets, self._edges[size], size, *ranges)

    def _ranges_of(self, rule: MaskRule, window: int | None) -> tuple[Tensor, Tensor] | None:
        """None if the model's mask is not one range for each token."""
        starts = _starts(self._bases, self._targets, window)
        if rule.allows is causal_mask_function and not window:
            return starts, self._targets + 1
        index = torch.arange(len(starts), device=starts.device)
        zero, ends, gaps = index.new_zeros(1, 1), [], []
        for rows in index.split(_MASK_ROWS):
            same_row = self._bases[rows, None] == self._bases
            allowed = rule.allows(zero, zero, rows[:, None], index[None]) & same_row  # [rows, tokens]
            ends.append(self._targets[len(index) - 1 - allowed.flip(1).view(torch.uint8).argmax(1)] + 1)
            in_range = (self._targets >= starts[rows, None]) & (self._targets < ends[-1][:, None])
            gaps.append((allowed != in_range).any())
        return None if torch.stack(gaps).any() else (starts, torch.cat(ends))


def _starts(bases: Tensor, targets: Tensor, window: int | None) -> Tensor:
    return torch.maximum(bases, targets - (window - 1)) if window else bases


def _launch(
    call: Call, cache: Tensor, targets: Tensor, edges: Tensor, block_tokens: int, starts: Tensor, ends: Tensor
) -> Tensor:
    query, key, value = (
        (tensor if tensor.stride(3) == 1 else tensor.contiguous())[0].transpose(0, 1)
        for tensor in (call.query, call.key, call.value)
    )
    layer, scale = cache[call.layer], call.scale or query.shape[2] ** -0.5
    triton_kernels.store(layer, targets, key, value)
    return triton_kernels.attend(query.to(cache.dtype), layer, edges, block_tokens, starts, ends, scale)[None]
