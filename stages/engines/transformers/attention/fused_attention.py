"""Attention on a GPU: for each layer, one launch of the kernel for all singles and one for all segments."""

import numpy as np
import torch
from torch import Tensor

from stages.engines.transformers.attention.hooks import Call
from stages.engines.transformers.attention.kv_cache import KVCache
from stages.engines.transformers.attention.layer_specs import LayerSpecs
from stages.engines.transformers.attention.packed_batch import INDEX, SLOT, PackedBatch
from stages.engines.transformers.kernels import triton_kernels
from stages.engines.transformers.kernels.transfer import to_device


class FusedAttention:
    def __init__(self, specs: LayerSpecs, cache: KVCache, pack: PackedBatch) -> None:
        self._specs = specs
        self._cache = cache
        self._pack = pack
        self._slots, self._index = pack.state[SLOT], pack.state[INDEX]
        self._ranges = {reach: pack.ranges(number) for number, reach in enumerate(specs.reaches)}
        self._single_edges = torch.arange(pack.singles + 1, device=pack.state.device)
        self._segment_edges: dict[int, Tensor] = {}

    def __call__(self, number: int, call: Call) -> Tensor:
        layer, (pages, table) = self._specs.layers[number], self._cache.layers[number]
        query, key, value = (t if t.stride(2) == 1 else t.contiguous() for t in (call.query, call.key, call.value))
        if layer.source == number:
            triton_kernels.store(pages, table, self._slots, self._index, key, value)
        query = query.to(pages.dtype)
        output = query.new_empty(*query.shape[:2], layer.value_dim)
        gaps = bool(layer.reach.bidirectional and self._specs.bidirectional and self._specs.bidirectional.joined)
        tensors = query, output, pages, table, self._slots, self._index, self._ranges[layer.reach]
        terms = triton_kernels.Terms(layer.kv_heads, call.scale, call.cap, call.sinks, gaps)
        if self._pack.singles:
            triton_kernels.attend(*tensors, self._single_edges, 1, terms)
        if self._pack.segments:
            size = triton_kernels.block_tokens(query.shape[1] // layer.kv_heads, layer.key_dim, query.itemsize)
            triton_kernels.attend(*tensors, self._edges(size), size, terms)
        return output

    def _edges(self, size: int) -> Tensor:
        if size not in self._segment_edges:
            starts = [np.arange(offset, offset + length, size) for offset, length, _ in self._pack.segments]
            self._segment_edges[size] = to_device(np.concatenate([*starts, [len(self._slots)]]), self._slots.device)
        return self._segment_edges[size]
