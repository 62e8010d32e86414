"""Faster float32 matmuls on a CPU. Whether oneDNN beats torch's default, MKL, depends on the CPU and on the rows."""

from collections.abc import Callable
from functools import cache
from timeit import timeit
from typing import Any

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 64
_DECODE_ROWS, _TILE_ROWS = 16, 512  # for the trials
_CLEAR_WIN = 0.9
_TOWERS = ("vision", "visual")


class PackedLinear(nn.Linear):
    """A linear layer whose weight lies in oneDNN's own layout."""

    gelu: str | None = None  # the approximation of an activation that it applies as it goes

    def forward(self, input: Tensor) -> Tensor:
        return _product(input, self.weight, self.bias, self.gelu)


def prepack(model: Any) -> None:
    """Packs linear layers in place where that is faster on this machine: a tower's meet many rows, the others few."""
    first = next(model.parameters())
    if not first.is_cpu or first.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return
    in_towers, elsewhere = _onednn_wins(_TILE_ROWS), _onednn_wins(_DECODE_ROWS)
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and (in_towers if any(tower in name for tower in _TOWERS) else elsewhere):
            pack(layer)
    if in_towers and _fusing_wins():
        for module in model.modules():
            _fuse_activation(module)


def pack(layer: nn.Linear) -> None:
    layer.__class__ = PackedLinear
    layer.weight = nn.Parameter(_packed(layer.weight), requires_grad=False)


def _fuse_activation(block: Any) -> None:
    """In a vision tower's feed-forward block, saves a pass over its largest tensor, if the block then does the same."""
    children = dict(block.named_children())
    if children.keys() != {"fc1", "activation_fn", "fc2"} or not isinstance(first := block.fc1, PackedLinear):
        return
    probe = torch.linspace(-3, 3, 4 * first.in_features).view(1, 4, -1)
    expected, block.activation_fn = block(probe), nn.Identity()
    for first.gelu in ("tanh", "none"):
        if (block(probe) - expected).norm() <= 2e-6 * expected.norm():
            return
    first.gelu, block.activation_fn = None, children["activation_fn"]


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: str | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "gelu" if gelu else "none", [], gelu or "")


@cache
def _onednn_wins(count: int) -> bool:
    weight, rows = torch.ones(1536, 768), torch.ones(count, 768)
    packed = _packed(weight)
    return _wins(lambda: _product(rows, packed), lambda: nn.functional.linear(rows, weight), _CLEAR_WIN)


@cache
def _fusing_wins() -> bool:
    packed, rows = _packed(torch.ones(1536, 768) / 768), torch.ones(_TILE_ROWS, 768)
    return _wins(
        lambda: _product(rows, packed, gelu="tanh"),
        lambda: nn.functional.gelu(_product(rows, packed), approximate="tanh"),
        1,
    )


def _wins(ours: Callable[[], Tensor], default: Callable[[], Tensor], margin: float) -> bool:
    """By the best of a few turns each, since other processes are starting meanwhile."""
    turns = [(timeit(ours, number=1), timeit(default, number=1)) for _ in range(12)]
    return min(turn[0] for turn in turns) < margin * min(turn[1] for turn in turns)
