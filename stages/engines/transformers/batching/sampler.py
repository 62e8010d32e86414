"""Chooses each sequence's next token."""

import hashlib
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from stages.engines.transformers.batching.sequence import Sequence
from stages.engines.transformers.model.transfer import to_device

NOT_FINITE = -1  # in place of a token, for a row whose logits overflowed


class Sampler:
    def __init__(self, default_penalty: float | None) -> None:
        self._default_penalty = default_penalty or 1.0

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """`logits` is [sequences, vocabulary]. The tokens stay on the device, and the host does not wait for them."""
        groups: defaultdict[tuple[float, float, int, float], list[int]] = defaultdict(list)
        for row, sequence in enumerate(sequences):
            options = sequence.request.options
            penalty = options.repetition_penalty or self._default_penalty
            groups[penalty, options.temperature, options.top_k, options.top_p].append(row)
        best, tokens = logits.max(dim=-1)
        for (penalty, temperature, top_k, top_p), rows in groups.items():
            if penalty != 1 or temperature:
                index = to_device(np.array(rows), logits.device)
                members = [sequences[row] for row in rows]
                scores = _penalised(logits[index].float(), members, penalty)
                tokens[index] = _draw(scores, members, temperature, top_k, top_p) if temperature else scores.argmax(-1)
        return torch.where(best.isfinite(), tokens, NOT_FINITE)


def _penalised(scores: Tensor, sequences: list[Sequence], penalty: float) -> Tensor:
    if penalty == 1:
        return scores
    longest = max(len(sequence.prompt_vocabulary) + len(sequence.tokens) for sequence in sequences)
    padded = np.empty((len(sequences), longest), np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        prompt = sequence.prompt_vocabulary
        row[: len(prompt)], row[len(prompt) :] = prompt, prompt[0]  # a repeat is penalised once
        row[len(prompt) : len(prompt) + len(sequence.tokens)] = sequence.tokens
    return RepetitionPenaltyLogitsProcessor(float(penalty))(to_device(padded, scores.device), scores)


def _draw(scores: Tensor, sequences: list[Sequence], temperature: float, top_k: int, top_p: float) -> Tensor:
    scores = (scores - scores.amax(-1, keepdim=True)) / max(temperature, 1e-20)
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    cumulative = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
    draws = to_device(np.array([[_uniform(sequence)] for sequence in sequences]), scores.device)
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]


def _uniform(sequence: Sequence) -> float:
    """A number in [0, 1) from the seed, the row's id and the token's index: no batch, device or retry changes it."""
    name = f"{sequence.request.options.seed}:{len(sequence.tokens)}:{sequence.request.id}"
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6).digest()) / 2**48
