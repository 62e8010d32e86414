"""The GPU's kernels against torch's attention: on a GPU if there is one, and otherwise in Triton's interpreter."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from stages.engines.transformers.model import triton_kernels  # noqa: E402

GPU = torch.cuda.is_available()
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3} | ({torch.bfloat16: 2e-2} if GPU else {})


@pytest.fixture(scope="module")
def process():
    """Triton chooses between its compiler and its interpreter when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(not GPU))):
            pool.submit(int).result()
        yield pool


def store_and_attend(block_tokens, *tensors):
    layer, targets, query, key, value, edges, starts, ends = (tensor.to("cuda" if GPU else "cpu") for tensor in tensors)
    triton_kernels.store(layer := layer.clone(), targets, key.transpose(0, 1), value.transpose(0, 1))
    return layer.cpu(), triton_kernels.attend(
        query.transpose(0, 1), layer, edges, block_tokens, starts, ends, 0.2
    ).cpu()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("kv_heads", "group", "dim"), [(2, 2, 256), (3, 3, 64), (1, 7, 72), (2, 1, 12)])
@pytest.mark.parametrize("step", ["prefill", "decode"])
def test_each_token_attends_to_its_range_of_the_cache_and_to_nothing_else(process, dtype, kv_heads, group, dim, step):
    torch.manual_seed(0)
    bases, pasts, lengths = [5, 300, 150], [0, 70, 3], [41, 23, 1] if step == "prefill" else [1, 1, 1]
    layer = torch.full((2, 400, kv_heads, dim), torch.nan, dtype=dtype)  # which would spread, if it were read
    for base, past in zip(bases, pasts, strict=True):
        layer[:, base : base + past].normal_()
    rows = [torch.arange(b + p, b + p + n) for b, p, n in zip(bases, pasts, lengths, strict=True)]
    targets = torch.cat(rows)
    starts = torch.cat([(row - 66).clamp(min=base) for row, base in zip(rows, bases, strict=True)])  # a window
    ends = torch.cat([(row // 8 * 8 + 8).clamp(max=row[-1] + 1) for row in rows])  # blocks that see both ways
    query, key, value = (torch.randn(h, len(targets), dim).to(dtype) for h in (kv_heads * group, kv_heads, kv_heads))
    size = triton_kernels.prefill_block_tokens(group, dim, dtype.itemsize) if step == "prefill" else 1
    edges = [edge for n, end in zip(lengths, accumulate(lengths), strict=True) for edge in range(end - n, end, size)]

    tensors = layer, targets, query, key, value, torch.tensor([*edges, len(targets)]), starts, ends
    stored, output = process.submit(store_and_attend, size, *tensors).result()

    layer[:, targets] = torch.stack([key, value]).transpose(1, 2)
    torch.testing.assert_close(stored, layer, atol=0, rtol=0, equal_nan=True)
    mask = (torch.arange(400) >= starts[:, None]) & (torch.arange(400) < ends[:, None])
    keys, values = layer.nan_to_num().double().transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query.double(), keys, values, mask, scale=0.2, enable_gqa=True
    ).transpose(0, 1)
    assert (output - expected).norm() <= TOLERANCES[dtype] * expected.norm()


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("step", ["prefill", "decode"])
def test_attention_compiles_for_gemmas_wide_heads_within_the_shared_memory_of_a_small_gpu(capability, step):
    block_tokens = triton_kernels.prefill_block_tokens(2, 256, 2) if step == "prefill" else 1
    sizes = triton_kernels.launch_sizes(4, 2, 256, 2, block_tokens)
    options = {name: sizes.pop(name) for name in ("num_warps", "num_stages")}
    types = ["*bf16"] * 4 + ["*i64"] * 3 + ["fp32", "i32", "i32"] + ["constexpr"] * len(sizes)
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if kind not in ("fp32", "constexpr")}
    signature = dict(zip(triton_kernels._attend.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(triton_kernels._attend, signature, sizes, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert compiled.metadata.shared <= (227 if capability == 90 else 99) * 1024
