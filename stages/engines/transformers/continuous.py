"""The fast path: rows join and leave the running batch at any step."""

from time import monotonic

import torch
from torch import Tensor

from stages.engines.transformers.advance import Advance
from stages.engines.transformers.prefix_cache import PrefixCache
from stages.engines.transformers.runner import Runner
from stages.engines.transformers.scheduler import Scheduler
from stages.engines.transformers.sequence import Sequence, out_of_memory
from stages.errors import RowError
from stages.meter import Meter

# Filling every slot first gives the largest decode batches, but on a CPU it can take minutes, in which no row ends.
_LONGEST_PREFILL_SECONDS, _PAUSE_SECONDS = 30, 1


class ContinuousBatching:
    def __init__(self, runner: Runner, advance: Advance, max_batch: int, meter: Meter) -> None:
        self._runner = runner
        self._advance = advance
        self._meter = meter
        self._prefixes = PrefixCache(runner.cache, runner.budget.prefixes)
        prefill_tokens = 8192 if runner.device.type == "cuda" else 1024
        known = self._prefixes.known if runner.budget.prefixes else None
        self._scheduler = Scheduler(runner.capacity, max_batch, prefill_tokens, known)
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
        admitted = [] if paused else self._scheduler.admit()
        self._runner.move(self._scheduler.take_moves())
        try:
            if admitted:
                self._prefill(admitted)
                self._prefill_seconds += monotonic() - start
                if self._prefill_seconds >= _LONGEST_PREFILL_SECONDS:
                    self._pause_ends = monotonic() + _PAUSE_SECONDS
            else:
                self._prefill_seconds = 0
                self._decode(paused)
        except torch.OutOfMemoryError:
            pass  # dealt with below, once the traceback has let go of the step's tensors
        else:
            return
        self._shrink(admitted)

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
        self._take(logits, sequences)

    def _decode(self, paused: bool) -> None:
        running = self._scheduler.running
        self._meter.count("decode_steps")
        self._meter.count("decoded_rows", len(running))
        if self._scheduler.waiting and not paused:
            full = len(running) >= self._scheduler.max_batch
            self._meter.count("steps_at_max_batch" if full else "steps_with_full_kv_cache")
        with self._meter.time("generate.decode"):
            self._take(self._runner.decode(running, self._scheduler.width), running)

    def _take(self, logits: Tensor, sequences: list[Sequence]) -> None:
        ended = self._advance(logits, sequences)
        for sequence in sequences:
            sequence.keep_step()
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
