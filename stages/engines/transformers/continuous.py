"""The fast path: rows join and leave the running batch at any step."""

from torch import Tensor

from stages.engines.transformers.advance import Advance
from stages.engines.transformers.runner import Runner
from stages.engines.transformers.scheduler import Scheduler
from stages.engines.transformers.sequence import Sequence
from stages.errors import RowError
from stages.meter import Meter


class ContinuousBatching:
    def __init__(self, runner: Runner, advance: Advance, max_batch: int, meter: Meter) -> None:
        self._runner = runner
        self._advance = advance
        self._meter = meter
        prefill_tokens = 8192 if runner.device.type == "cuda" else 1024
        self._scheduler = Scheduler(runner.capacity, max_batch, prefill_tokens)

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
        scheduler = self._scheduler
        admitted = scheduler.admit()
        self._runner.move(scheduler.take_moves())
        if admitted:
            self._take(self._runner.prefill(admitted, scheduler.width), admitted)
        elif scheduler.running:
            self._meter.count("decode_steps")
            self._meter.count("decoded_rows", len(scheduler.running))
            self._take(self._runner.decode(scheduler.running, scheduler.width), scheduler.running)

    def _take(self, logits: Tensor, sequences: list[Sequence]) -> None:
        ended = self._advance(logits, sequences)
        for sequence in ended:
            if sequence.done.exception():
                self._runner.wipe(sequence, self._scheduler.width)
        self._scheduler.release(ended)
