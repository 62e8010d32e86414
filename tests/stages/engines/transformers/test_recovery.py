"""Running out of memory, a model that turns out not to suit the fast path, and a GPU that fails."""

import asyncio
import weakref

import pytest
import torch

from stages.engines.base import EngineDiedError
from stages.engines.transformers import fallback
from stages.engines.transformers.attention.layer_specs import UnsupportedError
from stages.engines.transformers.fallback import PaddedBatches
from stages.engines.transformers.model.vision import Vision
from stages.engines.transformers.scheduler import continuous, memory_pressure
from stages.engines.transformers.scheduler.runner import Runner
from stages.engines.transformers.scheduler.scheduler import CPU_PACE, GPU_PACE
from tests.support.models.agreement import check_against_generate
from tests.support.models.chats import as_row, image, picture, turn
from tests.support.models.harness import Harness

CHATS = [[turn("user", image(picture(n)), "red cat " * 9 * n + "what")] for n in range(6)]
LIMITS = [9, 3, 14, 5, 12, 7]


def running_out(monkeypatch, when):
    """The step's keys, values and states are written first. Returns the plans that went well."""
    run, plans = Runner.run, []

    def limited(self, plan, images):
        result = run(self, plan, images)
        if all(piece.sequence.request.id for piece in plan.decodes + plan.prefills):  # not the start-up check
            if when(plan):
                raise torch.OutOfMemoryError
            plans.append(plan)
        return result

    monkeypatch.setattr(Runner, "run", limited)
    return plans


@pytest.mark.parametrize(
    ("family", "pace", "when"),
    [
        ("gemma3", CPU_PACE, lambda plan: len(plan.prefills) > 1),
        ("gemma3", GPU_PACE, lambda plan: sum(piece.end - piece.start for piece in plan.prefills) > 70),
        ("gemma3", GPU_PACE, lambda plan: len(plan.decodes) > 1),
        ("qwen3.5", GPU_PACE, lambda plan: len(plan.decodes) > 2),
    ],
    ids=["too many prompts", "too many tokens", "too many replies", "with recurrent states"],
)
def test_running_out_of_memory_shrinks_the_step_and_changes_no_token(checkpoint, monkeypatch, family, pace, when):
    monkeypatch.setattr(continuous, "pace_for", lambda _: pace)
    running_out(monkeypatch, when)
    assert check_against_generate(checkpoint(family), CHATS, LIMITS, {}).counts["out_of_memory"]


def test_the_vision_tower_gets_fewer_tiles_at_once_when_it_runs_out(checkpoint, monkeypatch):
    def limited(self, batch, run=Vision._run):
        if len(batch.tiles) > 2:
            raise torch.OutOfMemoryError
        return run(self, batch)

    monkeypatch.setattr(Vision, "_run", limited)
    assert check_against_generate(checkpoint("idefics3"), CHATS[:2], LIMITS[:2], {}).counts["out_of_memory"]


def test_the_batch_grows_back_once_memory_is_there_again(checkpoint, monkeypatch):
    faults = iter([True, True])
    monkeypatch.setattr(memory_pressure, "_PATIENCE", 4)
    plans = running_out(monkeypatch, lambda plan: len(plan.decodes) > 2 and next(faults, False))
    check_against_generate(checkpoint("gemma3"), CHATS, [40] * 6, {})
    rows = [len(plan.decodes) for plan in plans if not plan.prefills]
    assert rows[0] <= 3 < max(rows)


def test_the_fallback_also_shrinks_its_batch_and_grows_it_back(checkpoint, monkeypatch):
    sizes = []

    def limited(self, batch, generate=PaddedBatches._generate):
        sizes.append(len(batch))
        if len(batch) > 1 and sizes.count(1) < 2:
            raise torch.OutOfMemoryError
        generate(self, batch)

    monkeypatch.setattr(fallback, "_PATIENCE", 2)
    monkeypatch.setattr(PaddedBatches, "_generate", limited)
    check_against_generate(checkpoint("mllama"), [[turn("user", "cat " * n)] for n in range(1, 7)], LIMITS, {})
    assert sizes[-4:] == [1, 1, 2, 2]


def test_a_row_that_does_not_fit_by_itself_fails_alone(checkpoint, monkeypatch):
    running_out(monkeypatch, lambda plan: any(piece.sequence.request.id == "big" for piece in plan.prefills))
    harness = Harness(checkpoint("gemma3"), generation={"max_new_tokens": 4})
    records = harness.answer([harness.record(as_row([turn("user", name)]), name) for name in ("a", "big", "c")])
    assert [record.failure and record.failure.kind for record in records] == [None, "out_of_memory", None]


def test_a_late_fallback_frees_the_cache_and_finishes_the_rows_that_had_begun(checkpoint, monkeypatch):
    pools, alive = [], []

    def refusing(self, plan, prepare=Runner.prepare):
        if any(piece.sequence.request.id == "3" for piece in plan.started):
            pools.append(weakref.ref(self.language.cache._pool))
            raise UnsupportedError("the test says so")
        return prepare(self, plan)

    monkeypatch.setattr(Runner, "prepare", refusing)
    monkeypatch.setattr(
        PaddedBatches, "step", lambda self, step=PaddedBatches.step: alive.append(pools[0]()) or step(self)
    )
    (notice,) = check_against_generate(checkpoint("qwen3.5"), CHATS, LIMITS, {"max_batch": 2}).notices
    assert "the test says so" in notice
    assert alive[0] is None


@pytest.mark.parametrize(
    "fault",
    [
        torch.AcceleratorError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"),
        RuntimeError("Triton Error [CUDA]: unspecified launch failure"),
    ],
    ids=["torch", "cuBLAS", "Triton"],
)
def test_after_a_cuda_fault_every_caller_hears_that_the_engine_has_died(checkpoint, monkeypatch, fault):
    def failing(*_):
        raise fault

    harness = Harness(checkpoint("gemma3"))
    request = harness.record(as_row(CHATS[0])).request
    with harness.engine() as engine:
        monkeypatch.setattr(Runner, "run", failing)
        for _ in range(2):
            with pytest.raises(EngineDiedError, match=str(fault)[-20:]):
                asyncio.run(engine.generate(request))
