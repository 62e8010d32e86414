"""Attention over the pages with torch's own operations. It runs on any device, and is the kernel's reference."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stages.engines.transformers.attention.hooks import Call
from stages.engines.transformers.attention.kv_cache import KVCache, LayerPages
from stages.engines.transformers.attention.layer_specs import AttentionWindow, Layer, LayerSpecs
from stages.engines.transformers.attention.packed_batch import INDEX, SLOT, PackedBatch, Segment

# Of keys and values in one call. On a CPU they are then read back from the core's own cache. A GPU wants few calls.
_BAND_BYTES = {"cpu": 2**20, "cuda": 2**28}


class Band(NamedTuple):
    """Neighbours in the pack that go through attention together: some singles, or one segment."""

    tokens: slice
    pages: Tensor  # [rows * pages]
    keys: Tensor  # [rows, 1, keys]: each key's index in its row
    mask: Tensor  # [rows, 1, queries, keys], to be added to the scores
    gathered: Tensor  # [rows * pages, page tokens, width]: room for the copy, which all bands share
    key: Tensor  # [rows, kv heads, keys, dim]: a view of that
    value: Tensor
    causal: bool  # its mask is the plain triangle, half of which attention then skips


class PlainAttention:
    def __init__(self, specs: LayerSpecs, cache: KVCache, pack: PackedBatch) -> None:
        self._specs = specs
        self._cache = cache
        self._pack = pack
        self._targets: dict[int, tuple[Tensor, Tensor]] = {}
        self._bands: dict[tuple[object, ...], list[Band]] = {}

    def __call__(self, number: int, call: Call) -> Tensor:
        layer, stored = self._specs.layers[number], self._cache.layers[number]
        if layer.source == number:
            both = torch.cat([call.key.flatten(1), call.value.flatten(1)], dim=1)
            stored.pages.index_put_(self._targets_in(stored), both.to(stored.pages.dtype))
        if (kind := layer._replace(source=0)) not in self._bands:
            self._bands[kind] = self._bands_for(layer, stored)
        outputs = []
        for band in self._bands[kind]:
            torch.index_select(stored.pages, 0, band.pages, out=band.gathered)
            outputs.append(self._attend(call, band))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _targets_in(self, stored: LayerPages) -> tuple[Tensor, Tensor]:
        if (table := stored.table.storage_offset()) not in self._targets:
            slots, index, size = self._pack.state[SLOT], self._pack.state[INDEX], stored.pages.shape[1]
            self._targets[int(table)] = stored.table[slots, index // size], index % size
        return self._targets[int(table)]

    def _attend(self, call: Call, band: Band) -> Tensor:
        rows, kv_heads, _, _ = band.key.shape
        query, mask = call.query[band.tokens].to(band.key.dtype), band.mask
        tokens, heads, dim = query.shape
        if call.picked is not None:
            picked = call.picked[band.tokens].long().unflatten(0, (rows, 1, -1))  # [rows, 1, queries, picks]
            hidden = mask.new_full((*mask.shape[:3], mask.shape[3] + 1), -torch.inf)
            mask = mask + hidden.scatter_(3, (picked + 1).clamp(0, mask.shape[3]), 0)[..., 1:]
        if call.cap or call.sinks is not None or call.bias is not None:
            return self._attend_in_steps(call, band, query, mask)
        if tokens == rows:  # the heads that share a key go in as that many queries, so each key is read once
            query = query.reshape(rows, kv_heads, -1, dim)
            output = scaled_dot_product_attention(query, band.key, band.value, mask, scale=call.scale)
            return output.reshape(rows, heads, -1)
        key, value = band.key, band.value
        if query.is_cuda:  # the fused kernel that takes a mask wants a key for each head
            key, value = (tensor.repeat_interleave(heads // kv_heads, 1) for tensor in (key, value))
        masking: dict[str, Any] = {"is_causal": True} if band.causal and call.picked is None else {"attn_mask": mask}
        output = scaled_dot_product_attention(
            query.transpose(0, 1)[None], key, value, scale=call.scale, enable_gqa=key.shape[1] != heads, **masking
        )
        return output[0].transpose(0, 1)

    def _attend_in_steps(self, call: Call, band: Band, query: Tensor, mask: Tensor) -> Tensor:
        """For the terms that torch's fused attention lacks."""
        rows, kv_heads, _, _ = band.key.shape
        query = query.unflatten(1, (kv_heads, -1)).unflatten(0, (rows, -1))
        scores = torch.einsum("rqhgd,rhkd->rhgqk", query, band.key).flatten(1, 2).float() * call.scale
        if call.cap:
            scores = (scores / call.cap).tanh() * call.cap
        if call.bias is not None:
            bias = call.bias[:, band.tokens].unflatten(1, (rows, -1)).transpose(0, 1)
            scores = scores + bias.gather(3, band.keys.clamp(max=bias.shape[3] - 1)[:, None].expand_as(scores))
        scores = scores + mask
        if call.sinks is not None:
            sinks = call.sinks[band.tokens].unflatten(0, (rows, -1)).transpose(1, 2)
            scores = torch.cat([scores, sinks[..., None].float()], dim=3)
        weights = scores.softmax(3)[..., : mask.shape[3]].to(query.dtype).unflatten(1, (kv_heads, -1))
        return torch.einsum("rhgqk,rhkd->rqhgd", weights, band.value).flatten(2, 3).flatten(0, 1)

    def _bands_for(self, layer: Layer, stored: LayerPages) -> list[Band]:
        shapes = list(self._shapes(layer, stored.pages))
        room = stored.pages.new_empty(max(rows * pages for _, rows, pages in shapes), *stored.pages.shape[1:])
        return [self._band(layer, stored.table, tokens, rows, room[: rows * pages]) for tokens, rows, pages in shapes]

    def _shapes(self, layer: Layer, pages: Tensor) -> Iterator[tuple[slice, int, int]]:
        """Each band's tokens, its rows, and the pages that it reads for each."""
        size, held, pasts = pages.shape[1], layer.reach.held, self._pack.pasts
        most = _BAND_BYTES[pages.device.type] // pages[0].nbytes
        start = longest = 0
        for row, count in enumerate((pasts // size - held.first(pasts) // size + 1).tolist()):
            if row > start and (row + 1 - start) * max(longest, count) > most:
                yield slice(start, row), row - start, longest
                start, longest = row, 0
            longest = max(longest, count)
        if longest:
            yield slice(start, len(pasts)), len(pasts) - start, longest
        for offset, length, past in self._pack.segments:
            yield slice(offset, offset + length), 1, (past + length - 1) // size - held.first(past) // size + 1

    def _band(self, layer: Layer, table: Tensor, tokens: slice, rows: int, room: Tensor) -> Band:
        state, size = self._pack.state, room.shape[1]
        slots, index = (state[field, tokens].view(rows, -1) for field in (SLOT, INDEX))
        starts, ends, pinned = self._pack.ranges(self._specs.reaches.index(layer.reach))[:, tokens].view(3, rows, -1, 1)
        columns = layer.reach.held.first(index[:, :1]) // size + torch.arange(len(room) // rows, device=room.device)
        keys = (columns[:, :1] * size + torch.arange(len(room) // rows * size, device=room.device))[:, None]
        seen = (keys >= starts) & (keys < ends) | (keys < pinned)
        if layer.reach.bidirectional:  # a later token is seen only if it is of the same span, and not text in between
            key_ends = ends[..., 0].gather(1, (keys[:, 0] - index[:, :1]).clamp(0, index.shape[1] - 1))
            seen &= (keys <= index[..., None]) | (key_ends[:, None] == ends)
        mask = room.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)[:, None]
        pages = table[slots[:, :1], columns.minimum(index[:, -1:] // size)].flatten()  # short rows repeat their last
        halves = room.view(rows, -1, layer.width).tensor_split([layer.kv_heads * layer.key_dim], dim=2)
        key, value = (half.unflatten(2, (layer.kv_heads, -1)).transpose(1, 2) for half in halves)
        is_start = Segment(tokens.start, tokens.stop - tokens.start, 0) in self._pack.segments
        return Band(tokens, pages, keys, mask, room, key, value, is_start and layer.reach == AttentionWindow())
