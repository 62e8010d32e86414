"""A request while it is being answered."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from stages.engines.request import Request
from stages.record import FinishReason

Completion = tuple[list[int], FinishReason]


@dataclass(eq=False)
class Sequence:
    request: Request
    done: Future[Completion] = field(default_factory=Future)
    tokens: list[int] = field(default_factory=list)  # generated so far
    slot: int = -1
    stored: int = 0  # tokens whose keys and values are in the slot
    position: tuple[int, ...] = ()  # of the last stored token, on each of the model's axes

    @property
    def prompt_length(self) -> int:
        return len(self.request.token_ids)

    @property
    def full_length(self) -> int:
        """The most that it can need of the cache."""
        return self.prompt_length + self.request.options.max_new_tokens
