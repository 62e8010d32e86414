"""Makes steps smaller when the device runs out of memory, and larger again once it has not for a while."""

import torch

from stages.core.meter import Meter
from stages.engines.transformers.model.vision import Vision
from stages.engines.transformers.scheduler.scheduler import Limits, Plan, Scheduler
from stages.engines.transformers.scheduler.sequence import Sequence, out_of_memory

_PATIENCE = 64  # steps. It doubles whenever growing back has led to running out again.
_FEWEST_TOKENS = 64


class MemoryPressure:
    def __init__(self, scheduler: Scheduler, vision: Vision, can_step_back: bool, meter: Meter) -> None:
        self._scheduler = scheduler
        self._vision = vision
        self._can_step_back = can_step_back
        self._meter = meter
        self._full_batch_values = vision.batch_values
        self._patience = _PATIENCE
        self._calm_steps = 0
        self._has_grown = False

    def step_went_well(self) -> None:
        self._calm_steps += 1
        scheduler, vision = self._scheduler, self._vision
        small = scheduler.limits != scheduler.full_limits or vision.batch_values < self._full_batch_values
        if small and self._calm_steps >= self._patience:
            scheduler.limits = Limits(*map(min, (2 * limit for limit in scheduler.limits), scheduler.full_limits))
            vision.batch_values = min(2 * vision.batch_values, self._full_batch_values)
            self._calm_steps, self._has_grown = 0, True

    def step_ran_out(self, plan: Plan) -> None:
        """Takes the step back, and halves what it had most of. With nothing to halve, a row gets one more try."""
        self._meter.count("out_of_memory")
        self._meter.notice(
            "The engine ran out of memory, and went on with smaller batches. Lower resources.kv_cache_gb."
        )
        self._patience *= 1 + self._has_grown
        self._calm_steps, self._has_grown = 0, False
        scheduler = self._scheduler
        scheduler.prefixes.clear()
        self._vision.forget()
        torch.cuda.empty_cache()
        for piece in reversed(plan.decodes + plan.prefills):
            if not (sequence := piece.sequence).done.done():
                sequence.length = sequence.prompt_length + len(sequence.tokens)
                if self._can_step_back and piece in plan.decodes:
                    sequence.stored = piece.start
                else:
                    scheduler.preempt(sequence)
        if not self._halve(plan):
            self._blame((plan.prefills or plan.decodes)[0].sequence)
        while len(scheduler.running) > scheduler.limits.rows:
            scheduler.preempt(scheduler.running[-1])

    def _halve(self, plan: Plan) -> bool:
        limits, tokens = self._scheduler.limits, sum(piece.end - piece.start for piece in plan.prefills)
        if len(plan.prefills) > 1:
            limits = limits._replace(prompts=len(plan.prefills) // 2)
        elif plan.prefills and self._vision.largest_call:
            self._vision.batch_values = self._vision.largest_call // 2
        elif _FEWEST_TOKENS < tokens <= limits.tokens:
            limits = limits._replace(tokens=tokens // 2)
        elif (rows := len(plan.decodes) + len(plan.prefills)) > 1:
            limits = limits._replace(rows=rows // 2)
        else:
            return False
        self._scheduler.limits = limits
        return True

    def _blame(self, sequence: Sequence) -> None:
        if sequence.ran_out_alone and not sequence.done.done():
            sequence.done.set_exception(out_of_memory())
            self._scheduler.release(sequence)
            self._scheduler.limits, self._vision.batch_values = self._scheduler.full_limits, self._full_batch_values
        sequence.ran_out_alone = True  # once more, now that the caches are empty
