"""What the engine does for its device. The GPU's code runs here on a CPU, with stand-ins for capture and for memory."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention

from stages.engines.options import EngineOptions
from stages.engines.transformers.batching import continuous, cuda_graphs, eligibility
from stages.engines.transformers.batching.fallback import PaddedBatches
from stages.engines.transformers.batching.runner import Runner
from stages.engines.transformers.model import cpu_kernels
from stages.engines.transformers.model.attention import Call, MaskRule, Segment, bands_for
from stages.engines.transformers.model.loading import choose_dtype
from stages.engines.transformers.model.memory_budget import MemoryBudget
from stages.engines.transformers.model.vision import Vision
from tests.support import oracle
from tests.support.agreement import check_against_generate
from tests.support.chats import as_row, generated_chats, turn
from tests.support.harness import Harness

LIMITS = [9, 3, 14, 5, 12, 7]
SMALL_CACHE = {"kv_cache_gb": 0.002}  # the stand-in for the kernel reads all of it


def traced(step, inputs):
    """Like a CUDA graph, a trace keeps the operations and not the Python, and fails if the host reads a value."""
    graph = make_fx(step, _allow_non_fake_inputs=True)(inputs)
    return lambda: graph(inputs)


def plain_store(layer, targets, key, value):
    layer[:, targets] = torch.stack([key, value])


def plain_attend(query, layer, edges, block_tokens, starts, ends, scale):
    """What test_triton_kernels.py shows the kernel to do, which the interpreter does too slowly for a whole model."""
    place = torch.arange(layer.shape[1], device=layer.device)
    mask = (place >= starts[:, None]) & (place < ends[:, None])
    query, (keys, values) = query.transpose(0, 1)[None], layer.nan_to_num().transpose(1, 2)[:, None]
    return scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Takes the GPU's branches. Returns the kernels' module."""
    kernels = pytest.importorskip("stages.engines.transformers.model.triton_kernels")
    monkeypatch.setattr(kernels, "store", plain_store)
    monkeypatch.setattr(kernels, "attend", plain_attend)
    monkeypatch.setattr(cpu_kernels, "_onednn_wins", lambda _: False)
    monkeypatch.setattr(eligibility, "has_fused_attention", lambda _: True)
    monkeypatch.setattr(continuous, "pace_for", lambda _: continuous.GPU_PACE)
    return kernels


@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl"])
def test_steps_that_are_captured_at_the_start_and_run_ahead_give_the_tokens_of_generate(
    checkpoint, like_a_gpu, monkeypatch, family
):
    events, decode = [], Runner.decode

    def watched(self, sequences, width, chosen=None):
        events.append("step" if chosen is None else "step ahead")
        return decode(self, sequences, width, chosen)

    monkeypatch.setattr(Runner, "decode", watched)
    monkeypatch.setattr(cuda_graphs, "capture_for", lambda _: lambda *given: events.append("capture") or traced(*given))
    resources = SMALL_CACHE | {"max_batch": 4}
    assert (
        check_against_generate(checkpoint(family), generated_chats(10), [20, *LIMITS, 20, 2, 1], resources).notices
        == []
    )
    assert events.count("step ahead") > events.count("step")
    assert events.count("capture") == 1
    assert events.index("capture") < events.index("step ahead")


def test_each_bucket_of_rows_has_a_graph_and_its_spare_rows_hold_the_filler():
    seen = []
    replayed = cuda_graphs.Graphs(
        lambda state: seen.append(state[0].tolist()) or state.T * 2,
        lambda step, inputs: lambda: step(inputs),
        filler=torch.tensor([[-1]]),
        logits=torch.zeros(40, 1),
    )
    for live, rows in ((40, 40), (33, 40), (32, 32), (17, 32), (16, 16), (1, 16)):
        assert replayed(torch.arange(live)[None])[:, 0].tolist() == [2 * row for row in range(live)]
        assert seen.pop() == [*range(live), *[-1] * (rows - live)]


def test_a_graph_that_differs_from_the_eager_step_is_dropped_with_a_warning(checkpoint, like_a_gpu, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "capture_for", lambda _: lambda step, inputs: step(inputs) or (lambda: None))
    readings = check_against_generate(checkpoint("gemma3"), generated_chats(6), LIMITS, SMALL_CACHE)
    assert "without a CUDA graph" in readings.notices[0]


@pytest.mark.parametrize("fault", ["differs", "no C compiler"])
def test_a_kernel_that_is_wrong_or_cannot_be_built_is_dropped_with_a_warning(
    checkpoint, like_a_gpu, monkeypatch, fault
):
    def attend(query, *_):
        if fault == "differs":
            return query
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(like_a_gpu, "attend", attend)
    (notice,) = check_against_generate(checkpoint("gemma3"), generated_chats(6), LIMITS, SMALL_CACHE).notices
    assert "without its Triton kernel" in notice
    assert ("differ" if fault == "differs" else "C compiler") in notice


def test_a_mask_with_gaps_goes_to_plain_attention(like_a_gpu):
    from stages.engines.transformers.model.fused_attention import FusedPrefill

    query, key, value = torch.randn(3, 1, 2, 6, 4, generator=torch.Generator().manual_seed(0))
    rule = MaskRule(lambda _batch, _head, q, k: (k <= q) & ((q - k) % 2 == 0))
    step = FusedPrefill(torch.zeros(1, 2, 8, 2, 4), [Segment(0, 6, 0, 0)], torch.arange(6))
    expected = scaled_dot_product_attention(
        query, key, value, rule.allows(0, 0, torch.arange(6)[:, None], torch.arange(6))
    )
    torch.testing.assert_close(step.attend(Call(0, query, key, value, rule, None, None)), expected.transpose(1, 2))


def test_on_a_gpu_waiting_rows_are_gathered_for_a_prefill(checkpoint, like_a_gpu, monkeypatch):
    sizes, prefill = [], Runner.prefill
    monkeypatch.setattr(Runner, "prefill", lambda self, rows, width: sizes.append(rows) or prefill(self, rows, width))
    chats, limits = [[turn("user", str(n))] for n in range(48)], [10 + n % 24 for n in range(48)]
    readings = check_against_generate(checkpoint("gemma3"), chats, limits, SMALL_CACHE | {"max_batch": 24})
    refills = [len(rows) for rows in sizes if rows[0].request.id and int(rows[0].request.id) >= 24]
    assert min(refills[:-1]) >= 3
    assert readings.counts["steps_at_max_batch"] > 0


def running_out(monkeypatch, owner, name, when):
    real = getattr(owner, name)

    def limited(self, sequences, *rest):
        result = real(self, sequences, *rest) if owner is Runner else None  # the cache is already written to
        if when(sequences, *rest):
            raise torch.OutOfMemoryError
        return result if owner is Runner else real(self, sequences, *rest)

    monkeypatch.setattr(owner, name, limited)


@pytest.mark.parametrize("step", ["prefill", "decode", "decode ahead"])
def test_running_out_of_memory_shrinks_the_batch_and_loses_no_row(checkpoint, monkeypatch, step):
    if step == "decode ahead":
        monkeypatch.setattr(continuous, "pace_for", lambda _: continuous.GPU_PACE)
    running_out(
        monkeypatch, Runner, step.split()[0], lambda rows, *rest: len(rows) > 1 and ("ahead" not in step or rest[1:])
    )
    readings = check_against_generate(checkpoint("gemma3"), generated_chats(6), LIMITS, {})
    assert readings.counts["out_of_memory"]


def test_the_fallback_also_shrinks_its_batch(checkpoint, monkeypatch):
    sizes = []
    running_out(monkeypatch, PaddedBatches, "_generate", lambda batch: sizes.append(len(batch)) or len(batch) > 1)
    check_against_generate(checkpoint("qwen3.5"), [[turn("user", "cat " * n)] for n in range(1, 7)], LIMITS, {})
    assert max(sizes) > 1


def test_a_row_that_does_not_fit_by_itself_fails_alone(checkpoint, monkeypatch):
    running_out(monkeypatch, Runner, "prefill", lambda sequences, _: any(s.request.id == "big" for s in sequences))
    harness = Harness(checkpoint("gemma3"), generation={"max_new_tokens": 4})
    records = harness.answer([harness.record(as_row([turn("user", name)]), name) for name in ("a", "big", "c")])
    assert [record.failure and record.failure.kind for record in records] == [None, "out_of_memory", None]


def test_the_caches_on_a_gpu_come_from_its_share_of_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (700, 800))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
    whole, half = (MemoryBudget.of(EngineOptions(gpus_per_engine=share), torch.device("cuda")) for share in (1, 0.5))
    assert (whole.kv_cache, half.kv_cache) == (0.6 * 700, 0.6 * 300)


@pytest.mark.parametrize(
    ("has_bfloat16", "model", "dtype"),
    [(True, "gemma3", torch.bfloat16), (False, "gemma3", torch.float32), (False, "llava", torch.float16)],
)
def test_a_gpu_gets_the_best_type_that_it_has(monkeypatch, has_bfloat16, model, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    assert choose_dtype("auto", torch.device("cuda"), model) == dtype


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_prepacked_weights_give_the_same_logits(checkpoint, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_onednn_wins", lambda _: True)
    monkeypatch.setattr(cpu_kernels, "_fusing_wins", lambda: True)
    name = checkpoint("gemma3")
    inputs, packed = oracle.inputs(name, generated_chats(2)[1]), copy.deepcopy(oracle.model(name))
    with torch.inference_mode():
        cpu_kernels.prepack(packed)
        assert {layer.gelu for name, layer in packed.named_modules() if name.endswith("fc1")} == {"tanh"}
        torch.testing.assert_close(packed(**inputs).logits, oracle.model(name)(**inputs).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_where_packing_wins_for_few_rows_alone_the_vision_tower_is_left_as_it_is(checkpoint, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_onednn_wins", lambda rows: rows < 100)
    cpu_kernels.prepack(model := copy.deepcopy(oracle.model(checkpoint("gemma3"))))
    packed = [name for name, layer in model.named_modules() if isinstance(layer, cpu_kernels.PackedLinear)]
    assert "lm_head" in packed
    assert not [name for name in packed if "vision" in name]


def test_tiles_that_are_encoded_side_by_side_reach_their_own_rows(checkpoint, monkeypatch):
    monkeypatch.setattr(Vision, "_batches", lambda _, tiles: [[tile] for tile in tiles])
    readings = check_against_generate(checkpoint("idefics3"), generated_chats(6), LIMITS, {"engine_threads": 2})
    assert readings.counts["tiles_encoded"] > 10


def test_short_rows_are_not_padded_to_a_long_one():
    assert bands_for([10, 12, 900, 905, 11], slack=50) == [(0, 2, 12), (2, 4, 905), (4, 5, 11)]
