"""Faster float32 products on a CPU. torch's default, MKL, runs far below oneDNN on AMD's."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 64


class PackedLinear(nn.Linear):
    """A linear layer whose weight lies in oneDNN's own layout."""

    gelu: str | None = None  # the approximation of an activation that it applies as it goes

    def forward(self, input: Tensor) -> Tensor:
        return _product(input, self.weight, self.bias, self.gelu)


def prepack(model: Any) -> bool:
    """Packs the model's linear layers in place, if that is faster on this machine."""
    first = next(model.parameters())
    if not first.is_cpu or first.dtype != torch.float32 or not _onednn_wins():
        return False
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = PackedLinear
            layer.weight = nn.Parameter(_packed(layer.weight), requires_grad=False)
    for module in model.modules():
        _fuse_activation(module)
    return True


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
