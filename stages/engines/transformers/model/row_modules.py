"""Runs the modules that keep a state for each row. They need a batch of rows, where the others take a pack."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from stages.engines.transformers.attention.packed_batch import INDEX, SLOT, PackedBatch, Segment
from stages.engines.transformers.kernels.transfer import to_device
from stages.engines.transformers.model.row_states import RowStates

_MOST_PADDING = 1.25


@dataclass(frozen=True)
class _Batch:
    """Neighbouring rows of the pack, padded on the left. Only rows with no past are ever padded."""

    pack: PackedBatch
    tokens: slice
    lengths: list[int]
    past: int  # of the longest row

    @cached_property
    def slots(self) -> Tensor:
        return self.rows(self.pack.state[None, SLOT])[:, -1]

    @cached_property
    def real(self) -> Tensor | None:
        """[rows, tokens]: which are not padding."""
        real = np.arange(max(self.lengths))[::-1] < np.array(self.lengths)[:, None]
        return None if real.all() else to_device(real, self.pack.state.device)

    @cached_property
    def padding(self) -> Tensor:
        """[rows, 1]: how much shorter each row is than the longest."""
        return self.past + max(self.lengths) - 1 - self.rows(self.pack.state[None, INDEX])[:, -1:]

    @cached_property
    def counts(self) -> Tensor:
        """[rows, longest row + 1]: how many tokens come before each column. An indexer takes this as its mask."""
        columns = torch.arange(self.past + max(self.lengths) + 1, device=self.padding.device)
        return (columns - self.padding).clamp(min=0)

    @cached_property
    def _places(self) -> Tensor:
        width = max(self.lengths)
        places = [np.arange(row * width - length, row * width) for row, length in enumerate(self.lengths, 1)]
        return to_device(np.concatenate(places), self.pack.state.device)

    def rows(self, value: Any) -> Any:
        """From [1, tokens, ...] to [rows, tokens, ...]. Anything else is left as it is."""
        if isinstance(value, tuple):
            return tuple(map(self.rows, value))
        if not isinstance(value, Tensor) or value.shape[:2] != (1, self.pack.state.shape[1]):
            return value
        own = value[0, self.tokens]
        if self.real is not None:
            own = own.new_zeros(self.real.numel(), *own.shape[1:]).index_copy_(0, self._places, own)
        return own.unflatten(0, (len(self.lengths), -1))

    def packed(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1) if self.real is None else rows.flatten(0, 1).index_select(0, self._places)


class RowModules:
    def __init__(self, states: RowStates, modules: dict[Any, bool]) -> None:
        """`modules` says of each whether it is an indexer."""
        self.modules = modules
        self.pads = bool(modules)  # whether new rows of different lengths may share a call
        self._states = states
        self._batches: list[_Batch] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        for module, indexer in self.modules.items():
            names = list(inspect.signature(module.forward).parameters)
            module.forward = partial(self._run, module.forward, names, indexer)
        try:
            yield
        finally:
            for module in self.modules:
                del module.forward

    def start(self, pack: PackedBatch) -> None:
        if not self.modules:
            return
        singles = _Batch(pack, slice(pack.singles), [1] * pack.singles, int(pack.pasts.max(initial=0)))
        self._batches = [singles] if pack.singles else []
        for group in _groups(pack.segments, _MOST_PADDING if self.pads else 1):
            tokens, lengths = slice(group[0].offset, group[-1].offset + group[-1].length), [s.length for s in group]
            self._batches.append(_Batch(pack, tokens, lengths, group[0].past))

    def _run(self, forward: Callable[..., Any], names: list[str], indexer: bool, *given: Any, **named: Any) -> Tensor:
        arguments, outputs = dict(zip(names, given, strict=False)) | named, []
        for batch in self._batches:
            masks = {name: batch.counts if indexer else batch.real for name in names if name.endswith("mask")}
            self._states.lend(batch.slots, fresh=not batch.past)
            output = forward(**{name: batch.rows(value) for name, value in arguments.items()} | masks)
            self._states.take_back()
            if indexer:  # from columns of the padded batch to indices in the row
                output = torch.where(output < 0, -1, output - batch.padding[..., None])
            outputs.append(batch.packed(output))
        if indexer:
            picks = max(output.shape[1] for output in outputs)
            outputs = [pad(output, (0, picks - output.shape[1]), value=-1) for output in outputs]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None]


def _groups(segments: list[Segment], most_padding: float) -> list[list[Segment]]:
    groups: list[list[Segment]] = []
    for segment in segments:
        lengths = [other.length for other in (*groups[-1], segment)] if groups else []
        fresh = groups and not segment.past and not groups[-1][0].past
        if fresh and max(lengths) * len(lengths) <= most_padding * sum(lengths):
            groups[-1].append(segment)
        else:
            groups.append([segment])
    return groups
