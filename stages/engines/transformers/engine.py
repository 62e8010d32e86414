"""The engine's generating half. Many callers feed it at once; the model runs on a thread of its own."""

import asyncio
import os
import queue
import threading
from typing import Any

import torch

from stages.engines.checkpoint import Checkpoint
from stages.engines.options import EngineOptions, ModelOptions
from stages.engines.request import Layout, Request
from stages.engines.stopping import Stopping
from stages.engines.transformers.advance import Advance
from stages.engines.transformers.attention import UnsupportedError
from stages.engines.transformers.continuous import ContinuousBatching
from stages.engines.transformers.eligibility import fast_runner
from stages.engines.transformers.fallback import PaddedBatches
from stages.engines.transformers.loading import load_model, load_tokenizer
from stages.engines.transformers.sampling import Sampler
from stages.engines.transformers.sequence import Sequence
from stages.meter import Meter
from stages.record import Record, Reply

_FALLBACK_BATCH = 8


class Engine:
    name = "generate"

    def __init__(self, model: Any, tokenizer: Any, options: EngineOptions, meter: Meter) -> None:
        self._model = model
        self._options = options
        self._meter = meter
        listed = model.generation_config.eos_token_id
        stop_tokens = {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}
        self._pad_token = tokenizer.pad_token_id or 0
        self._stopping = Stopping(stop_tokens, lambda ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        self._advance = Advance(Sampler(model.generation_config.repetition_penalty), self._stopping)
        self._inbox: queue.SimpleQueue[Sequence | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, model: ModelOptions, options: EngineOptions, gpu: bool, meter: Meter
    ) -> "Engine":
        device = torch.device("cuda" if gpu and torch.cuda.is_available() else "cpu")
        if gpu and device.type == "cpu":
            meter.notice("The engine was given a GPU that torch cannot use, so it runs on the CPU.")
        return cls(load_model(checkpoint, model.dtype, device), load_tokenizer(checkpoint), options, meter)

    async def __call__(self, record: Record) -> None:
        assert record.request is not None
        record.reply = await self.generate(record.request)
        record.request = None

    async def generate(self, request: Request) -> Reply:
        sequence = Sequence(request)
        sequence.done.set_running_or_notify_cancel()  # a caller that gives up does not take the row from its slot
        self._inbox.put(sequence)
        tokens, reason = await asyncio.wrap_future(sequence.done)
        return self._stopping.reply(request, tokens, reason)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _serve(self) -> None:
        # Ray leaves an actor with a share of a CPU one thread. OpenMP keeps this setting for each thread.
        torch.set_num_threads(self._options.engine_threads or os.cpu_count() or 1)
        unanswered: set[Sequence] = set()
        try:
            with torch.inference_mode():
                self._loop(unanswered)
        except BaseException as error:  # every caller must hear of it, now or later, or the job would hang
            for sequence in list(unanswered):
                sequence.done.set_exception(error)
            while late := self._inbox.get():
                late.done.set_exception(error)

    def _loop(self, unanswered: set[Sequence]) -> None:
        path: ContinuousBatching | PaddedBatches | None = None
        while True:
            while path is None or path.idle or not self._inbox.empty():
                if (sequence := self._inbox.get()) is None:
                    return
                unanswered.add(sequence)
                sequence.done.add_done_callback(lambda _, answered=sequence: unanswered.discard(answered))  # type: ignore[misc]
                path = path or self._choose_path(sequence.request.layout)
                path.add(sequence)
            with self._meter.time("generate"):
                path.step()

    def _choose_path(self, layout: Layout) -> ContinuousBatching | PaddedBatches:
        try:
            if layout is Layout.OPAQUE:
                raise UnsupportedError("its processor's image inputs cannot be taken apart")
            runner = fast_runner(self._model, self._options.kv_cache_gb, self._meter)
        except UnsupportedError as reason:
            self._meter.notice(f"This model runs through `generate`, without continuous batching: {reason}.")
            return PaddedBatches(
                self._model, self._pad_token, self._advance, self._options.max_batch or _FALLBACK_BATCH
            )
        max_batch = self._options.batch_limit(gpu=runner.device.type == "cuda")
        return ContinuousBatching(runner, self._advance, max_batch, self._meter)
