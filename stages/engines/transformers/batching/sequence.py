"""A request while it is being answered."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from stages.core.errors import RowError
from stages.core.record import FinishReason
from stages.core.request import Array, Request

Completion = tuple[list[int], FinishReason, float]  # with the sum of the tokens' log-probabilities, if asked for


@dataclass(eq=False)
class Sequence:
    request: Request
    done: Future[Completion] = field(default_factory=Future)
    tokens: list[int] = field(default_factory=list)  # generated so far
    forced: list[int] = field(default_factory=list)  # the tokens to take, whatever the model would choose
    logprob: float = 0
    matcher: Any = None  # how far the tokens have come in the reply's grammar
    slot: int = -1
    stored: int = 0  # tokens whose keys and values are in the slot
    stored_tiles: int = 0  # of the prompt's, those that the slot had before its prefill
    first_position: tuple[int, ...] = ()  # of the first generated token, on each of the model's axes
    ran_out_alone: bool = False  # it has run out of memory in a batch of one

    @property
    def prompt_length(self) -> int:
        return len(self.request.token_ids)

    @property
    def full_length(self) -> int:
        """The most that it can need of the cache."""
        return self.prompt_length + self.request.options.max_new_tokens

    @cached_property
    def prompt_vocabulary(self) -> Array:
        """Each token of the prompt, once."""
        return np.unique(self.request.token_ids)

    def keep_step(self, ahead: bool = False) -> None:
        """Counts all but the latest token as stored, and that one too if its step was started `ahead`."""
        self.stored = self.prompt_length + len(self.tokens) - (not ahead)

    def restart(self) -> None:
        self.tokens, self.slot, self.stored, self.stored_tiles = [], -1, 0, 0
        self.logprob, self.matcher = 0, None


def out_of_memory() -> RowError:
    return RowError("out_of_memory", "the device has too little memory for this row alone; lower resources.kv_cache_gb")
