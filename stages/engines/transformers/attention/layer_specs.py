"""What a language model's layers keep and see. It holds no tensors, so the scheduler can plan with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stages.core.request import Array

_PAGE_TOKENS = 16  # in the group whose tokens take the most room

Span = tuple[int, int]


class UnsupportedError(Exception):
    """The model cannot run on the fast path."""


class Bidirectional(NamedTuple):
    """Which tokens of a prompt also see later ones: those with this value in this input."""

    input: str
    value: int
    joined: bool  # they all see one another, and not only their neighbours

    def marks(self, token_inputs: Mapping[str, Array]) -> Array:
        return token_inputs.get(self.input, np.empty(0)) == self.value

    def spans(self, token_inputs: Mapping[str, Array]) -> list[Span]:
        edges = np.flatnonzero(np.diff(self.marks(token_inputs), prepend=False, append=False)).tolist()
        return [(edges[0], edges[-1])] if self.joined and edges else list(zip(edges[::2], edges[1::2], strict=True))

    def bounds(self, token_inputs: Mapping[str, Array], length: int) -> Array:
        """[2, length]: the span that each token sees both ways, which for most is the token alone."""
        bounds, marks = np.arange(length) + np.array([[0], [1]]), self.marks(token_inputs)
        for start, end in self.spans(token_inputs):
            bounds[:, start + np.flatnonzero(marks[start:end])] = [[start], [end]]
        return bounds


class AttentionWindow(NamedTuple):
    """Which of its row's tokens a token attends to."""

    window: int = 0  # 0: all that came before
    chunked: bool = False  # the window moves in whole steps of its length
    keeps_prompt: bool = False  # the prompt never leaves the window
    bidirectional: bool = False
    bidirectional_passes_window: bool = False

    def first(self, index: Any) -> Any:
        """Where the window of the token at `index` starts."""
        if not self.window:
            return index * 0
        return index - index % self.window if self.chunked else (index >= self.window) * (index - self.window + 1)

    def ranges(self, index: Array, bounds: Array, prompt_lengths: Array) -> list[Array]:
        """Token n sees from starts[n] up to ends[n], and also all before pinned[n]."""
        starts, pinned = self.first(index), index * 0
        if self.bidirectional_passes_window:
            starts = np.minimum(starts, bounds[0])
        if self.keeps_prompt:
            in_reply = index >= prompt_lengths
            starts, pinned = starts * in_reply, prompt_lengths * in_reply
        return [starts, bounds[1] if self.bidirectional else index + 1, pinned]

    @property
    def held(self) -> "AttentionWindow":
        """The part that decides how long keys and values are needed."""
        return AttentionWindow() if self.keeps_prompt else AttentionWindow(self.window, self.chunked)


class Layer(NamedTuple):
    """One call to attention. A model that loops over its layers has several for each."""

    reach: AttentionWindow
    kv_heads: int
    key_dim: int
    value_dim: int
    source: int  # the layer whose keys and values it reads: itself, or an earlier one

    @property
    def width(self) -> int:
        return self.kv_heads * (self.key_dim + self.value_dim)


class PageGroup(NamedTuple):
    """Layers that need their keys and values equally long, and so keep them in the same pages."""

    reach: AttentionWindow
    page_tokens: int


@dataclass(frozen=True)
class LayerSpecs:
    layers: tuple[Layer, ...]
    bidirectional: Bidirectional | None = None
    sparse: bool = False  # an indexer picks the keys that each token sees
    biased: bool = False  # a term that depends on the distance is added to the scores

    @cached_property
    def reaches(self) -> list[AttentionWindow]:
        return list(dict.fromkeys(layer.reach for layer in self.layers))

    @cached_property
    def page_size(self) -> int:
        """In values. All groups draw on one pool of pages, so a narrower group fits more tokens into each."""
        return _PAGE_TOKENS * max(self._widths.values())

    @cached_property
    def groups(self) -> list[PageGroup]:
        return [PageGroup(reach, self.page_size // width) for reach, width in self._widths.items()]

    def group_of(self, reach: AttentionWindow) -> int:
        return list(self._widths).index(reach.held)

    @cached_property
    def _widths(self) -> dict[AttentionWindow, int]:
        widths: dict[AttentionWindow, int] = {}
        for number, layer in enumerate(self.layers):
            if layer.source == number:
                widths[layer.reach.held] = widths.get(layer.reach.held, 0) + layer.width
        return widths
