"""Gives sequences their next token, and answers those that it ends. Both paths share it."""

import numpy as np
from torch import Tensor

from stages.engines.stopping import Stopping
from stages.engines.transformers.constraint import Constraint
from stages.engines.transformers.sampling import NOT_FINITE, Sampler
from stages.engines.transformers.sequence import Sequence
from stages.engines.transformers.tiles import to_device
from stages.errors import RowError


class Advance:
    def __init__(self, constraint: Constraint, sampler: Sampler, stopping: Stopping) -> None:
        self._constraint = constraint
        self._sampler = sampler
        self._stopping = stopping

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> list[Sequence]:
        """Returns the sequences that ended."""
        logits = self._constraint(logits, sequences)
        tokens = [
            sequence.forced[len(sequence.tokens)] if sequence.forced and token != NOT_FINITE else token
            for sequence, token in zip(sequences, self._sampler(logits, sequences), strict=True)
        ]
        for sequence, token, logprob in zip(sequences, tokens, _logprobs(logits, tokens, sequences), strict=True):
            try:
                self._extend(sequence, token, logprob)
            except RowError as error:
                sequence.done.set_exception(error)
        return [sequence for sequence in sequences if sequence.done.done()]

    def _extend(self, sequence: Sequence, token: int, logprob: float) -> None:
        if token == NOT_FINITE:
            raise RowError("overflow", "the model's logits are not finite; try model.dtype bfloat16 or float32")
        if matcher := sequence.matcher:
            if token not in self._stopping.stop_tokens:
                matcher.consume_token(token)
            if matcher.is_error():
                raise RowError("constraint", f"the structure could not be kept: {matcher.get_error()[:200]}")
        sequence.tokens.append(token)
        sequence.logprob += logprob
        if sequence.forced:
            if len(sequence.tokens) == len(sequence.forced):
                sequence.done.set_result((sequence.tokens, "stop", sequence.logprob))
        elif reason := self._stopping.reason(sequence.request, sequence.tokens):
            sequence.done.set_result((sequence.tokens, reason, sequence.logprob))


def _logprobs(logits: Tensor, tokens: list[int], sequences: list[Sequence]) -> list[float]:
    if not any(sequence.request.options.logprobs for sequence in sequences):
        return [0] * len(tokens)
    chosen = to_device(np.array(tokens).clip(min=0)[:, None], logits.device)
    return logits.float().log_softmax(-1).gather(1, chosen)[:, 0].tolist()
