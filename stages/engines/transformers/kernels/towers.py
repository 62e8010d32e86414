"""Finds a model's vision tower, and spares its layers a copy each."""

from typing import Any

from torch import Tensor, nn

_NAMES = ("vision", "visual")


def in_tower(module_name: str) -> bool:
    return any(name in module_name for name in _NAMES)


def make_contiguous(model: Any) -> None:
    """Patches come from a convolution transposed. Residual sums keep that layout, and so every norm would copy them."""
    for name, layers in model.named_modules():
        if isinstance(layers, nn.ModuleList) and len(layers) and in_tower(name):
            layers[0].register_forward_pre_hook(_contiguous)


def _contiguous(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    is_tokens = inputs and isinstance(inputs[0], Tensor) and inputs[0].ndim == 3
    return (inputs[0].contiguous(), *inputs[1:]) if is_tokens else None
