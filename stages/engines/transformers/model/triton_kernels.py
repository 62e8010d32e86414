"""Attention over the KV cache in one launch, for prefill and decode alike.

Each query sees one range of the cache, which covers causal masks, sliding windows and two-way image attention. The
ranges are data and not shapes, so a row reads only its own keys and one CUDA graph serves every length.
"""

import math

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _store(
    key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor, targets: tl.tensor, key_token: tl.tensor,
    key_head: tl.tensor, value_token: tl.tensor, value_head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    head, dim, inside = column // DIM, column % DIM, column < HEADS * DIM
    target = tl.load(targets + token) * (HEADS * DIM) + column
    tl.store(keys + target, tl.load(key + token * key_token + head * key_head + dim, inside), inside)
    tl.store(values + target, tl.load(value + token * value_token + head * value_head + dim, inside), inside)


@triton.jit
def _attend(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, output: tl.tensor, edges: tl.tensor, starts: tl.tensor,
    ends: tl.tensor, scale: tl.tensor, query_token: tl.tensor, query_head: tl.tensor, HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes a few tokens of one row, with all the query heads that share one key head."""
    block, kv_head = tl.program_id(0), tl.program_id(1)
    token = tl.load(edges + block) + tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    real = token < tl.load(edges + block + 1)
    dim = tl.arange(0, WIDTH)[None]
    wanted = real[:, None] & (dim < DIM)
    q = tl.load(query + (token * query_token + head * query_head)[:, None] + dim, wanted, other=0)

    # From here on, places count from the first key that any of these queries sees.
    start, end = tl.load(starts + token, real, other=2**62), tl.load(ends + token, real, other=0)
    origin = tl.min(start)
    start, end = (start - origin).to(tl.int32), (end - origin).to(tl.int32)
    length = tl.max(end)
    keys += (origin * HEADS + kv_head) * DIM
    values += (origin * HEADS + kv_head) * DIM

    peak = tl.full([QUERIES], -1e30, tl.float32)  # finite, for a query that sees none of the first keys
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
    for first in range(0, length, KEYS):
        place = first + tl.arange(0, KEYS)
        at, stored = place[:, None] * (HEADS * DIM) + dim, (place[:, None] < length) & (dim < DIM)
        scores = tl.dot(q, tl.trans(tl.load(keys + at, stored, other=0)), input_precision="ieee") * scale
        scores = tl.where((place[None] >= start[:, None]) & (place[None] < end[:, None]), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        v = tl.load(values + at, stored, other=0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)
    mixed /= tl.where(real, total, 1)[:, None]
    tl.store(output + ((token * HEADS * GROUP + head) * DIM)[:, None] + dim, mixed, wanted)


def store(layer: Tensor, targets: Tensor, key: Tensor, value: Tensor) -> None:
    """`layer` is [2, capacity, kv heads, dim]; `key` and `value` are [tokens, kv heads, dim]."""
    tokens, heads, dim = key.shape
    strides = *key.stride()[:2], *value.stride()[:2]
    _store[(tokens,)](key, value, *layer, targets, *strides, heads, dim, triton.next_power_of_2(heads * dim))


def attend(
    query: Tensor, layer: Tensor, edges: Tensor, block_tokens: int, starts: Tensor, ends: Tensor, scale: float
) -> Tensor:
    """`query` is [tokens, heads, dim], and so is the result. Token n sees the cache from starts[n] up to ends[n].

    `edges` cuts the tokens into blocks, each of one row and of `block_tokens` at most.
    """
    _, _, kv_heads, dim = layer.shape
    output = query.new_empty(query.shape)
    sizes = launch_sizes(kv_heads, query.shape[1] // kv_heads, dim, query.itemsize, block_tokens)
    tensors = query, *layer, output, edges, starts, ends
    _attend[len(edges) - 1, kv_heads](*tensors, scale * math.log2(math.e), *query.stride()[:2], **sizes)
    return output


def prefill_block_tokens(group: int, dim: int, itemsize: int) -> int:
    return max(1, (64 if dim * itemsize <= 512 else 16) // group)


def launch_sizes(kv_heads: int, group: int, dim: int, itemsize: int, block_tokens: int) -> dict[str, int]:
    """They keep a program within 99 KB of shared memory, the least that GPUs since Ampere have."""
    width = max(16, triton.next_power_of_2(dim))
    return {
        "HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "WIDTH": width,
        "QUERIES": max(16, triton.next_power_of_2(block_tokens * group)),
        "KEYS": min(64, max(16, 2**14 // (width * itemsize))),
        "num_warps": 4,
        "num_stages": 2,
    }
