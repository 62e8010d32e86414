"""The prefix cache: keys and values of recent prompts, for later rows that begin the same way."""

from itertools import takewhile

from torch import Tensor

from stages.core.cache import SizedCache
from stages.core.request import Chunk
from stages.engines.transformers.batching.sequence import Sequence


class PrefixCache:
    def __init__(self, cache: Tensor, budget: float) -> None:
        self._cache = cache  # [layers, 2, capacity, kv heads, dim]
        self._budget = budget
        self._chunks: SizedCache[bytes, Tensor] = SizedCache(budget, lambda stored: stored.nbytes)

    def known(self, sequence: Sequence) -> list[Chunk]:
        """The leading chunks of its prompt that are here."""
        return list(takewhile(lambda chunk: chunk.key in self._chunks, sequence.request.chunks))

    def restore(self, sequence: Sequence, width: int) -> None:
        """Copies the known chunks into the sequence's slot."""
        base = sequence.slot * width
        for chunk in self.known(sequence):
            stored = self._chunks.get(chunk.key)
            assert stored is not None
            self._cache[:, :, base + sequence.stored : base + chunk.end] = stored
            sequence.stored, sequence.stored_tiles = chunk.end, chunk.tiles

    def keep(self, sequence: Sequence, width: int) -> None:
        slot = self._cache[:, :, sequence.slot * width :]
        chunks = sequence.request.chunks
        # Last first, so that a chunk is never dropped ahead of those that are useless without it.
        for start, chunk in reversed(list(zip([0, *(chunk.end for chunk in chunks)], chunks, strict=False))):
            if self._chunks.get(chunk.key) is None and slot[:, :, : chunk.end].nbytes <= self._budget:
                self._chunks.put(chunk.key, slot[:, :, start : chunk.end].clone())

    def clear(self) -> None:
        self._chunks.clear()
