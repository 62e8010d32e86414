"""What the engine does for its device. The GPU's code runs here on a CPU, with stand-ins for capture and for memory."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from stages.engines.options import EngineOptions
from stages.engines.transformers import cpu_kernels, graphs
from stages.engines.transformers.attention import bands_for
from stages.engines.transformers.budget import Budget
from stages.engines.transformers.engine import Engine
from stages.engines.transformers.fallback import PaddedBatches
from stages.engines.transformers.features import Vision
from stages.engines.transformers.loading import choose_dtype
from stages.engines.transformers.runner import Runner
from tests import oracle
from tests.agreement import check_against_generate
from tests.chats import as_row, generated_chats, turn
from tests.harness import Harness

LIMITS = [9, 3, 14, 5, 12, 7]


def traced(step, inputs):
    """Like a CUDA graph, a trace keeps the operations and not the Python, and fails if the host reads a value."""
    graph = make_fx(step, _allow_non_fake_inputs=True)(inputs)
    return lambda: graph(inputs)


def capturing_with(monkeypatch, capture):
    monkeypatch.setattr(cpu_kernels, "_onednn_wins", lambda _: False)
    monkeypatch.setattr(graphs, "capture_for", lambda _: capture)


@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl"])
def test_a_captured_decode_step_replays_to_the_tokens_of_generate(checkpoint, monkeypatch, family):
    captures = []
    capturing_with(monkeypatch, lambda *arguments: captures.append(1) or traced(*arguments))
    readings = check_against_generate(checkpoint(family), generated_chats(4), [20, 6, 20, 20], {"kv_cache_gb": 0.01})
    assert readings.notices == []
    assert 1 < len(captures) < readings.counts["decode_steps"] / 2


def test_a_graph_that_differs_from_the_eager_step_is_dropped_with_a_warning(checkpoint, monkeypatch):
    capturing_with(monkeypatch, lambda step, inputs: step(inputs) or (lambda: None))  # it replays nothing
    readings = check_against_generate(checkpoint("gemma3"), generated_chats(6), LIMITS, {})
    assert "without a CUDA graph" in readings.notices[0]


def running_out(monkeypatch, owner, name, when):
    real = getattr(owner, name)

    def limited(self, sequences, *rest):
        result = real(self, sequences, *rest) if owner is Runner else None  # the cache is already written to
        if when(sequences):
            raise torch.OutOfMemoryError
        return result if owner is Runner else real(self, sequences, *rest)

    monkeypatch.setattr(owner, name, limited)


@pytest.mark.parametrize("step", ["prefill", "decode"])
def test_running_out_of_memory_shrinks_the_batch_and_loses_no_row(checkpoint, monkeypatch, step):
    running_out(monkeypatch, Runner, step, lambda sequences: len(sequences) > 1)
    readings = check_against_generate(checkpoint("gemma3"), generated_chats(6), LIMITS, {})
    assert readings.counts["out_of_memory"]


def test_the_fallback_also_shrinks_its_batch(checkpoint, monkeypatch):
    sizes = []
    running_out(monkeypatch, PaddedBatches, "_generate", lambda batch: sizes.append(len(batch)) or len(batch) > 1)
    check_against_generate(checkpoint("qwen3.5"), [[turn("user", "cat " * n)] for n in range(1, 7)], LIMITS, {})
    assert max(sizes) > 1


def test_a_row_that_does_not_fit_by_itself_fails_alone(checkpoint, monkeypatch):
    running_out(monkeypatch, Runner, "prefill", lambda sequences: any(s.request.id == "big" for s in sequences))
    harness = Harness(checkpoint("gemma3"), generation={"max_new_tokens": 4})
    records = harness.answer([harness.record(as_row([turn("user", name)]), name) for name in ("a", "big", "c")])
    assert [record.failure and record.failure.kind for record in records] == [None, "out_of_memory", None]


def test_the_caches_on_a_gpu_come_from_its_share_of_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (700, 800))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
    whole, half = (Budget.of(EngineOptions(gpus_per_engine=share), torch.device("cuda")) for share in (1, 0.5))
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["gemma3", "idefics3", "llava", "qwen3-vl"])
def test_on_a_gpu_float32_with_cuda_graphs_gives_the_tokens_of_generate(checkpoint, monkeypatch, family):
    load = Engine.load
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(
        Engine, "load", lambda *a: load(a[0], a[1].model_copy(update={"dtype": "float32"}), a[2], True, a[4])
    )
    assert check_against_generate(checkpoint(family), generated_chats(6), LIMITS, {"kv_cache_gb": 1}).notices == []
