"""The fast path: rows join and leave the running batch at any step."""

from time import monotonic
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.engines.transformers.batching.next_token import Choice, NextToken
from stages.engines.transformers.batching.prefix_cache import PrefixCache
from stages.engines.transformers.batching.runner import Runner
from stages.engines.transformers.batching.scheduler import Scheduler
from stages.engines.transformers.batching.sequence import Sequence, out_of_memory
from stages.engines.transformers.model.transfer import to_device

# Filling every slot first gives the largest decode batches, but on a CPU it can take minutes, in which no row ends.
_LONGEST_PREFILL_SECONDS, _PAUSE_SECONDS = 30, 1


class Pace(NamedTuple):
    prefill_tokens: int
    refill_share: float  # of the slots, that must be free before a prefill
    looks_ahead: bool


# A GPU ends a prefill of one row long before the host has launched it all, so there rows are gathered first.
GPU_PACE = Pace(prefill_tokens=8192, refill_share=1 / 8, looks_ahead=True)
CPU_PACE = Pace(prefill_tokens=1024, refill_share=0, looks_ahead=False)


def pace_for(device: torch.device) -> Pace:
    return GPU_PACE if device.type == "cuda" else CPU_PACE


class ContinuousBatching:
    def __init__(self, runner: Runner, next_token: NextToken, max_batch: int, meter: Meter) -> None:
        self._runner = runner
        self._next_token = next_token
        self._meter = meter
        self._prefixes = PrefixCache(runner.cache, runner.budget.prefixes)
        self._pace = pace_for(runner.device)
        known = self._prefixes.known if runner.budget.prefixes else None
        self._scheduler = Scheduler(runner.capacity, max_batch, self._pace.prefill_tokens, known)
        self._ahead: Tensor | None = None  # the running rows' next logits, if that step is already queued
        self._prefill_seconds = 0.0  # since the last decode step
        self._pause_ends = 0.0

    @property
    def idle(self) -> bool:
        return not self._scheduler.waiting and not self._scheduler.running

    def add(self, sequence: Sequence) -> None:
        if sequence.full_length <= self._scheduler.capacity:
            self._scheduler.add(sequence)
            return
        message = (
            f"the prompt and max_new_tokens come to {sequence.full_length:,} tokens, and the KV cache holds "
            f"{self._scheduler.capacity:,}: raise resources.kv_cache_gb"
        )
        sequence.done.set_exception(RowError("too_long", message))

    def step(self) -> None:
        """Fills free slots if rows are waiting, and otherwise gives each running row one token."""
        start = monotonic()
        paused = start < self._pause_ends and bool(self._scheduler.running)
        refill = not paused and self._has_room()
        admitted = self._scheduler.admit() if refill and self._ahead is None else []
        self._runner.move(self._scheduler.take_moves())
        try:
            if admitted:
                self._prefill(admitted)
                self._prefill_seconds += monotonic() - start
                if self._prefill_seconds >= _LONGEST_PREFILL_SECONDS:
                    self._pause_ends = monotonic() + _PAUSE_SECONDS
            else:
                self._prefill_seconds = 0
                self._decode(look_ahead=self._pace.looks_ahead and not refill)
        except torch.OutOfMemoryError:
            pass  # dealt with below, once the traceback has let go of the step's tensors
        else:
            return
        self._shrink(admitted)

    def _has_room(self) -> bool:
        """Whether rows wait, and enough slots are free for them. If too few are, it counts the cause."""
        scheduler = self._scheduler
        if not scheduler.waiting:
            return False
        if (slots := scheduler.slots()) - len(scheduler.running) >= max(1, int(slots * self._pace.refill_share)):
            return True
        self._meter.count("steps_at_max_batch" if slots == scheduler.max_batch else "steps_with_full_kv_cache")
        return False

    def _prefill(self, sequences: list[Sequence]) -> None:
        width = self._scheduler.width
        for sequence in sequences:
            self._prefixes.restore(sequence, width)
        reused = sum(sequence.stored for sequence in sequences), sum(sequence.stored_tiles for sequence in sequences)
        logits = self._runner.prefill(sequences, width)
        self._meter.count("prompt_tokens_reused", reused[0])
        self._meter.count("tiles_reused", reused[1])
        for sequence in sequences:
            self._prefixes.keep(sequence, width)
        self._take(self._next_token.choose(logits, sequences), sequences)

    def _decode(self, look_ahead: bool) -> None:
        """With `look_ahead`, the next step is queued before this one's tokens are read, so the device never waits.

        A row that these tokens end has then been fed once too often, within its own slot.
        """
        running, width = self._scheduler.running, self._scheduler.width
        self._meter.count("decode_steps")
        self._meter.count("decoded_rows", len(running))
        with self._meter.time("generate.decode"):
            logits, self._ahead = self._ahead, None
            choice = self._next_token.choose(self._runner.decode(running, width) if logits is None else logits, running)
            ahead = self._runner.decode(running, width, choice.tokens) if look_ahead else None
            rows = {sequence: row for row, sequence in enumerate(running)}
            self._take(choice, running, look_ahead)
            if ahead is not None and running:
                order = [rows[sequence] for sequence in running]  # the last rows have moved into the freed slots
                self._ahead = ahead if len(order) == len(rows) else ahead[to_device(np.array(order), ahead.device)]

    def _take(self, choice: Choice, sequences: list[Sequence], ahead: bool = False) -> None:
        ended = self._next_token.take(choice, sequences)
        for sequence in sequences:
            sequence.keep_step(ahead)
        for sequence in ended:
            if sequence.done.exception():
                self._runner.wipe(sequence, self._scheduler.width)
                self._prefixes.clear()
        self._scheduler.release(ended)

    def _shrink(self, admitted: list[Sequence]) -> None:
        """After running out of memory: halves what was being tried, and puts its rows back in the queue."""
        scheduler, vision = self._scheduler, self._runner.vision
        self._meter.count("out_of_memory")
        self._meter.notice(
            "The engine ran out of memory, and went on with smaller batches. Lower resources.kv_cache_gb."
        )
        self._prefixes.clear()
        vision.forget()
        torch.cuda.empty_cache()
        if len(admitted) > 1 or (admitted and vision.shrink(admitted[0].request.tiles)):
            if len(admitted) > 1:
                scheduler.prefill_rows = len(admitted) // 2
            scheduler.requeue(admitted)
        elif not admitted and len(scheduler.running) > 1:
            scheduler.max_batch = len(scheduler.running) // 2
            scheduler.requeue(scheduler.running[scheduler.max_batch :])
        elif not (alone := (admitted or scheduler.running)[0]).ran_out_alone:
            alone.ran_out_alone = True  # once more, now that the caches are empty
            scheduler.requeue([alone])
        else:
            alone.done.set_exception(out_of_memory())
            scheduler.release([alone])
