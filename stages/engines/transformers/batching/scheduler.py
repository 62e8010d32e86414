"""Decides which sequences run, and where in the KV cache. It holds no tensors.

The cache is one run of `capacity` tokens, cut into slots of equal `width`. The running sequences fill the first
slots with no gaps, so a decode step reads the cache in place. The width follows the longest of them, which gives
many slots to short rows and few to long ones.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from stages.core.request import Chunk
from stages.engines.transformers.batching.sequence import Sequence

_WORTH_WAITING = 24  # shared tokens


class Move(NamedTuple):
    source: int
    target: int
    length: int


def bucket(size: int, smallest: int = 1) -> int:
    """The next of 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, ...: few distinct shapes, a quarter wasted at most."""
    step = max(smallest, 1 << max(0, (size - 1).bit_length() - 3))
    return -(-size // step) * step


class Scheduler:
    def __init__(
        self, capacity: int, max_batch: int, prefill_tokens: int, known: Callable[[Sequence], list[Chunk]] | None = None
    ) -> None:
        """`known` gives the leading chunks of a prompt that need no computing."""
        self._known = known
        self.prefill_rows = max_batch
        self.capacity = capacity
        self.max_batch = max_batch
        self.prefill_tokens = prefill_tokens
        self.width = 0
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # by slot
        self._moves: list[Move] = []

    def add(self, sequence: Sequence) -> None:
        assert sequence.full_length <= self.capacity
        self.waiting.append(sequence)

    def slots(self) -> int:
        """How many sequences could run once the next waiting one has joined."""
        return min(self.max_batch, self.capacity // self._width_with(self.waiting[0]))

    def admit(self) -> list[Sequence]:
        """Gives slots to waiting sequences, in order of arrival, for as many as one prefill takes."""
        admitted: list[Sequence] = []
        held: list[Sequence] = []  # they will find their prefix ready if they wait for this prefill
        computing: set[bytes] = set()
        budget = self.prefill_tokens
        while self.waiting and len(self.running) < self.max_batch and len(admitted) < self.prefill_rows:
            sequence = self.waiting[0]
            chunks = sequence.request.chunks
            ready = max((chunk.end for chunk in self._known(sequence)), default=0) if self._known else 0
            if self._known and any(chunk.key in computing and chunk.end - ready >= _WORTH_WAITING for chunk in chunks):
                held.append(self.waiting.popleft())
                continue
            if (admitted and sequence.prompt_length - ready > budget) or not self._make_room(sequence):
                break
            budget -= sequence.prompt_length - ready
            computing.update(chunk.key for chunk in chunks)
            sequence.slot = len(self.running)
            self.running.append(self.waiting.popleft())
            admitted.append(sequence)
        self.waiting.extendleft(reversed(held))
        return admitted

    def requeue(self, sequences: list[Sequence]) -> None:
        """Sends running sequences back to the head of the queue, to start over."""
        self.release(sequences)
        for sequence in reversed(sequences):
            sequence.restart()
            self.waiting.appendleft(sequence)

    def release(self, sequences: list[Sequence]) -> None:
        """Frees the sequences' slots, and closes the gaps with the last of the others."""
        for sequence in sorted(sequences, key=lambda sequence: -sequence.slot):
            last = self.running.pop()
            if last is not sequence:
                self._move(last, sequence.slot, self.width)
                self.running[sequence.slot] = last

    def take_moves(self) -> list[Move]:
        """The copies, in order, that bring the cache in line with the slots."""
        moves, self._moves = self._moves, []
        return moves

    def _make_room(self, newcomer: Sequence) -> bool:
        count = len(self.running) + 1
        if newcomer.full_length <= self.width and count * self.width <= self.capacity:
            return True
        width = self._width_with(newcomer)
        if count * width > self.capacity:
            return False
        # In this order, no slot is written before it has been read.
        for sequence in reversed(self.running) if width > self.width else self.running:
            self._move(sequence, sequence.slot, width)
        self.width = width
        return True

    def _width_with(self, newcomer: Sequence) -> int:
        longest = max(sequence.full_length for sequence in (*self.running, newcomer))
        return min(bucket(longest, smallest=16), self.capacity)

    def _move(self, sequence: Sequence, slot: int, width: int) -> None:
        source, target = sequence.slot * self.width, slot * width
        if sequence.stored and source != target:
            self._moves.append(Move(source, target, sequence.stored))
        sequence.slot = slot
