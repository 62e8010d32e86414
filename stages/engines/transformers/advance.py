"""Gives sequences their next token, and answers those that it ends. Both paths share it."""

from torch import Tensor

from stages.engines.stopping import Stopping
from stages.engines.transformers.sampling import NOT_FINITE, Sampler
from stages.engines.transformers.sequence import Sequence
from stages.errors import RowError


class Advance:
    def __init__(self, sampler: Sampler, stopping: Stopping) -> None:
        self._sampler = sampler
        self._stopping = stopping

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> list[Sequence]:
        """Returns the sequences that ended."""
        ended = []
        for sequence, token in zip(sequences, self._sampler(logits, sequences), strict=True):
            if token == NOT_FINITE:
                message = "the model's logits are not finite; try model.dtype bfloat16 or float32"
                sequence.done.set_exception(RowError("overflow", message))
                ended.append(sequence)
                continue
            sequence.tokens.append(token)
            if reason := self._stopping.reason(sequence.request, sequence.tokens):
                sequence.done.set_result((sequence.tokens, reason))
                ended.append(sequence)
        return ended
