"""Constrained decoding: each row of the batch has its own grammar state."""

from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask
from torch import Tensor

from stages.core.errors import UsageError, first_line
from stages.engines.transformers.kernels.transfer import to_device
from stages.engines.transformers.scheduler.sequence import Sequence

_BITS = 1 << np.arange(8, dtype=np.uint8)


class Constraint:
    def __init__(self, tokenizer: Any, stop_tokens: set[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = sorted(stop_tokens)
        self._vocabulary: Any = None  # takes a second to build, so it waits for the first row that needs it
        self._starts: dict[str, LLMatcher] = {}

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """The logits, [sequences, vocabulary], with minus infinity for each token that would break a row's grammar."""
        rows = [row for row, sequence in enumerate(sequences) if sequence.request.options.constrained]
        if not rows:
            return logits
        size = max(logits.shape[1], len(self._tokenizer))
        allowed = allocate_token_bitmask(len(sequences), size)
        for row in rows:
            sequence = sequences[row]
            sequence.matcher = sequence.matcher or self._start(sequence.request.options.grammar or "", size)
            fill_next_token_bitmask(sequence.matcher, allowed, row)
        bits = to_device(allowed.view(np.uint8), logits.device)[..., None] & to_device(_BITS, logits.device)
        return torch.where(bits.flatten(1)[:, : logits.shape[1]].bool(), logits, -torch.inf)

    def _start(self, grammar: str, size: int) -> LLMatcher:
        if grammar not in self._starts:
            try:
                self._vocabulary = self._vocabulary or from_tokenizer(self._tokenizer, size, self._stop_tokens)
                if (start := LLMatcher(self._vocabulary, grammar, log_level=0)).is_error():
                    raise ValueError(start.get_error())
            except ValueError as error:
                raise UsageError(f"generation: this tokenizer cannot be constrained: {first_line(error)}") from None
            self._starts[grammar] = start
        return self._starts[grammar].deep_copy()
