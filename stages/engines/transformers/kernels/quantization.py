"""8-bit linear layers, on torch's own int8 and fp8 matmuls, with a scale for each token and for each output.

As in SmoothQuant, an input channel that runs large is scaled down, and its weights up. A layer that 8 bits still
distort is left alone. Both are judged on one fixed probe, so every engine of a job makes the same choice.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from stages.core.errors import UsageError
from stages.core.meter import Meter
from stages.engines.transformers.kernels.trials import speed_up

_TYPES = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}
# The relative error in a layer's output beyond which it is left alone. fp8's rounding alone comes to 0.04.
_MOST_ERROR = {"int8": 0.03, "fp8": 0.06}
_ALIGNMENT = 16  # of both of a weight's sides, for CUDA's kernels
_FEWEST_CUDA_ROWS = 32
_PROBE_ROWS = 256
_CHOOSERS = ("lm_head", ".gate", "router")  # a small error in these picks another token or expert
_CLEAR_WIN = 1.1
_TINY = 1e-12


class QuantizedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, mode: str, sizes: Tensor) -> None:
        """`sizes` is the largest value that was seen in each input channel."""
        super().__init__()
        self.mode, self.in_features, self.out_features = mode, layer.in_features, layer.out_features
        weight = layer.weight.float()
        sizes = sizes.clamp(min=sizes.median() + _TINY)  # a channel that is quiet in the probe may not be in a row
        self.smoothing = ((weight.abs().amax(0) + _TINY) / sizes).sqrt()
        self.narrow, scales = _narrowed(weight / self.smoothing, mode)
        self.scales, self.bias = scales.T.contiguous(), layer.bias
        # Models look at a weight's type. One that computed with it would get no silent result.
        self.weight = layer.weight.new_full((), torch.nan).expand_as(layer.weight)

    def forward(self, input: Tensor) -> Tensor:
        rows, scales = _narrowed(input.reshape(-1, self.in_features) * self.smoothing, self.mode)
        if self.mode == "fp8":
            output = torch._scaled_mm(rows, self.narrow.T, scales, self.scales, out_dtype=torch.bfloat16)
            output = output if self.bias is None else output + self.bias
        else:
            spare = max(0, _FEWEST_CUDA_ROWS - len(rows)) * rows.is_cuda
            sums = torch._int_mm(pad(rows, (0, 0, 0, spare)) if spare else rows, self.narrow.T)[: len(rows)]
            output = sums.float().mul_(scales)
            if self.bias is None:
                output.mul_(self.scales)
            else:
                torch.addcmul(self.bias, output, self.scales, out=output)
        return output.to(input.dtype).view(*input.shape[:-1], self.out_features)


def check_device(mode: str, device: torch.device) -> None:
    if mode == "fp8" and (device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9)):
        raise UsageError("model.quantization: fp8 needs a GPU of compute capability 8.9 or more, such as an L4 or H100")


@torch.inference_mode()
def quantize(model: Any, mode: str, probe: Callable[[], object], meter: Meter) -> None:
    """`probe` runs the model once. Left alone are also the layers that it does not reach, and the output layer."""
    layers = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
    count, sizes = len(layers), _survey(layers, mode, probe)
    if not sizes:
        raise UsageError(f"model.quantization: none of this model's linear layers can run in {mode}")
    largest = max(sizes, key=lambda name: layers[name].weight.numel())
    gain = _gain(layers[largest], QuantizedLinear(layers[largest], mode, sizes[largest]))
    weights = sum(weight.numel() for weight in model.parameters())
    share = sum(layers[name].weight.numel() for name in sizes) / weights
    for name in sizes:  # each frees its memory before the next is made
        model.set_submodule(name, QuantizedLinear(layers.pop(name), mode, sizes[name]))
    meter.notice(f"{len(sizes)} of {count} linear layers run in {mode}. They hold {share:.0%} of the model's weights.")
    if gain < _CLEAR_WIN:
        meter.notice(f"model.quantization: {mode} saves memory, but gains no speed on this device, and may lose some.")


def _survey(layers: dict[str, nn.Linear], mode: str, probe: Callable[[], object]) -> dict[str, Tensor]:
    """The layers that 8 bits suit, each with its channels' sizes."""
    found: dict[str, Tensor | None] = {}

    def judge(name: str, layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if name not in found and arguments and arguments[0].numel() > layer.in_features:
            inputs = arguments[0].reshape(-1, layer.in_features)
            sizes, some = inputs.abs().amax(0).float(), slice(None, None, -(-len(inputs) // _PROBE_ROWS))
            expected = output.reshape(-1, layer.out_features)[some].float()
            errors = (QuantizedLinear(layer, mode, sizes)(inputs[some]) - expected).norm(dim=1)
            error = (errors / (expected.norm(dim=1) + _TINY)).square().mean().sqrt()
            found[name] = sizes if error <= _MOST_ERROR[mode] else None

    with ExitStack() as hooks:
        for name, layer in layers.items():
            if not (layer.in_features % _ALIGNMENT or layer.out_features % _ALIGNMENT or name.endswith(_CHOOSERS)):
                hooks.enter_context(layer.register_forward_hook(partial(judge, name)))
        probe()
    return {name: sizes for name, sizes in found.items() if sizes is not None}


def _gain(plain: nn.Linear, narrow: QuantizedLinear) -> float:
    rows = plain.weight.new_ones(4096 if plain.weight.is_cuda else 64, plain.in_features)
    return speed_up(lambda: narrow(rows)[0, 0].item(), lambda: plain(rows)[0, 0].item(), turns=3)


def _narrowed(rows: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Float32 rows, which it overwrites, in 8 bits, and the scale of each."""
    dtype, largest = _TYPES[mode]
    scales = torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_()).add_(_TINY).div_(largest)
    rows.div_(scales)
    return (rows.round_() if mode == "int8" else rows).to(dtype), scales
