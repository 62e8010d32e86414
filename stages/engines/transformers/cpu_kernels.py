"""Faster float32 products on a CPU. torch's default, MKL, runs far below oneDNN on AMD's."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 64


class PackedLinear(nn.Linear):
    """A linear layer whose weight lies in oneDNN's own layout."""

    def forward(self, input: Tensor) -> Tensor:
        return _product(input, self.weight, self.bias)


def prepack(model: Any) -> bool:
    """Packs the model's linear layers in place, if that is faster on this machine."""
    first = next(model.parameters())
    if not first.is_cpu or first.dtype != torch.float32 or not _onednn_wins():
        return False
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = PackedLinear
            layer.weight = nn.Parameter(_packed(layer.weight), requires_grad=False)
    return True


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _onednn_wins() -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    weight, rows = torch.ones(1536, 768), torch.ones(_TYPICAL_ROWS, 768)
    packed = _packed(weight)
    return _best_time(lambda: _product(rows, packed)) < _best_time(lambda: nn.functional.linear(rows, weight))


def _best_time(work: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(30):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
