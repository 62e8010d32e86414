"""Runs the model's own `forward` over the KV cache: packed prefills, and decode steps."""

import inspect
import math
from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.core.errors import UsageError
from stages.core.meter import Meter
from stages.core.request import Tile
from stages.core.units import GIB
from stages.engines.transformers import internals
from stages.engines.transformers.batching.cuda_graphs import Graphs
from stages.engines.transformers.batching.scheduler import Move
from stages.engines.transformers.batching.sequence import Sequence
from stages.engines.transformers.model import attention
from stages.engines.transformers.model.attention import Segment, UnsupportedError, bands_for
from stages.engines.transformers.model.memory_budget import MemoryBudget
from stages.engines.transformers.model.transfer import to_device
from stages.engines.transformers.model.vision import Vision

_BYTES_WORTH_A_CALL = 2**18  # of padding in one layer: reading so much takes as long as one more call to attention


class Runner:
    def __init__(self, model: Any, budget: MemoryBudget, meter: Meter) -> None:
        self.budget = budget
        self.fused: ModuleType | None = None  # `fused_attention`, once it has passed its check
        self.graphs: Graphs | None = None
        self._meter = meter
        self.model = model
        self.device: torch.device = model.device
        self.vision = Vision(model, budget.features, meter)
        self._takes = set(inspect.signature(model.forward).parameters)
        self._axes = self.positions([0], {}, []).shape[:-2]  # () for plain positions
        self.cache = self._allocate()  # [layers, 2, capacity, kv heads, dim]

    @property
    def capacity(self) -> int:
        return self.cache.shape[2] - 1  # the last place takes what a graph's spare rows store

    def move(self, moves: list[Move]) -> None:
        for source, target, length in moves:
            stored = self.cache[:, :, source : source + length]
            self.cache[:, :, target : target + length] = stored.clone() if abs(source - target) < length else stored

    def wipe(self, sequence: Sequence, width: int) -> None:
        """Clears a slot. Masked entries are still multiplied, so one that is not finite would spoil later rows."""
        self.cache[:, :, sequence.slot * width : (sequence.slot + 1) * width] = 0

    def prefill(self, sequences: list[Sequence], width: int) -> Tensor:
        """Stores what each slot lacks of its prompt. Returns the last positions' logits, [sequences, vocabulary]."""
        lengths = [sequence.prompt_length - sequence.stored for sequence in sequences]
        segments = [
            Segment(end - length, length, sequence.slot * width, sequence.stored)
            for sequence, length, end in zip(sequences, lengths, accumulate(lengths), strict=True)
        ]
        positions = [self.positions(s.request.token_ids, s.request.token_inputs, s.request.tiles) for s in sequences]
        inputs: dict[str, Any] = {
            "input_ids": self._pack([s.request.token_ids[s.stored :] for s in sequences]),
            "position_ids": self._pack([p[..., s.stored :] for p, s in zip(positions, sequences, strict=True)]),
            "logits_to_keep": self._pack([[segment.offset + segment.length - 1] for segment in segments])[0],
        }
        for name in {name for sequence in sequences for name in sequence.request.token_inputs} & self._takes:
            blank = np.zeros(max(sequence.prompt_length for sequence in sequences), np.int64)
            rows = [s.request.token_inputs.get(name, blank)[s.stored : s.prompt_length] for s in sequences]
            inputs[name] = self._pack(rows)
        if wanted := [tile for sequence in sequences for tile in sequence.request.tiles[sequence.stored_tiles :]]:
            with self._meter.time("generate.vision"):
                inputs["mm_encoder_outputs"] = self.vision.encoder_outputs(wanted, sequences[0].request)
        targets = self._pack([np.arange(s.base + s.past, s.base + s.past + s.length) for s in segments])[0]
        step = (self.fused.FusedPrefill if self.fused else attention.Prefill)(self.cache, segments, targets)
        logits = self._forward(step, **inputs)[0]
        for sequence, position in zip(sequences, positions, strict=True):
            sequence.first_position = tuple((position[..., -1] + 1).flatten().tolist())
        return logits

    def decode(self, sequences: list[Sequence], width: int, chosen: Tensor | None = None) -> Tensor:
        """Feeds the sequences, which fill the first slots, their latest tokens. Returns [sequences, vocabulary].

        `chosen` holds newer tokens, that the host has yet to read.
        """
        columns = [(s.tokens[-1], s.slot * width, len(s.tokens), s.prompt_length, *s.first_position) for s in sequences]
        tokens, bases, counts, *firsts = np.array(columns).T
        stored, *positions = (first + counts - (chosen is None) for first in firsts)
        state = to_device(np.stack([tokens, bases, stored, *positions]), self.device)
        if chosen is not None:
            state[0] = chosen
        if self.fused:
            return (self.graphs or self.fused_step)(state)
        # On a GPU a call costs more than any padding.
        slack = math.inf if self.device.type == "cuda" else _BYTES_WORTH_A_CALL / self.cache[0, :, 0].nbytes
        step = attention.Decode(self.cache, width, state[2], bands_for((stored + 1).tolist(), slack))
        return self._forward(step, input_ids=state[0, :, None], position_ids=state[3:].view(*self._axes, -1, 1))[:, 0]

    def fused_step(self, state: Tensor) -> Tensor:
        """`state` is [3 + position axes, rows]: tokens, where the slots start, stored lengths, positions."""
        assert self.fused
        step = self.fused.FusedDecode(self.cache, state[1], state[1] + state[2])
        return self._forward(step, input_ids=state[0, None], position_ids=state[3:].view(*self._axes, 1, -1))[0]

    def filler_state(self) -> Tensor:
        """One column of state for `fused_step`, which touches no slot."""
        return to_device(np.array([[0, self.capacity, 0, *[0] * math.prod(self._axes)]]).T.copy(), self.device)

    def positions(self, token_ids: list[int], token_inputs: dict[str, Any], tiles: list[Tile]) -> Any:
        """A prompt's positions as `generate` would find them: [1, tokens], or [axes, 1, tokens]."""
        ids = torch.tensor([token_ids])
        inputs = {name: torch.tensor(values)[None] for name, values in token_inputs.items()}
        if grids := [tile.grid for tile in tiles if tile.grid]:
            inputs["image_grid_thw"] = torch.tensor(grids)
        inputs["attention_mask"] = torch.ones_like(ids)
        return internals.position_ids(self.model, ids, inputs).cpu().numpy()

    def _forward(self, step: attention.Step, **inputs: Any) -> Tensor:
        # Without a mask, transformers looks through the positions for packed rows, and waits for the device to do so.
        unpadded = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
        with attention.during(step):
            return self.model(**inputs, attention_mask=unpadded, use_cache=False).logits

    def _pack(self, rows: list[Any]) -> Tensor:
        return to_device(np.atleast_2d(np.concatenate(rows, axis=-1)), self.device)

    def _allocate(self) -> Tensor:
        survey = attention.Survey()
        self._forward(survey, input_ids=self._pack([[0]]), position_ids=self._pack([self.positions([0], {}, [])]))
        layers = self.model.config.get_text_config().num_hidden_layers
        if survey.layers != list(range(layers)) or len(survey.shapes) != 1:
            raise UnsupportedError("its layers do not all keep keys and values of one shape")
        ((heads, dim),) = survey.shapes
        dtype = self.model.dtype
        shape = layers, 2, 1 + int(self.budget.kv_cache) // (layers * 2 * heads * dim * dtype.itemsize), heads, dim
        try:
            if self.device.type == "cuda":
                return torch.zeros(shape, dtype=dtype, device=self.device)
            # numpy's zeros take up memory only as they are written to.
            return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)
        except (MemoryError, torch.OutOfMemoryError):
            raise UsageError(
                f"resources.kv_cache_gb: {self.budget.kv_cache / GIB:.1f} GB do not fit beside the model"
            ) from None
