"""Divides the engine's memory between the KV cache and the feature cache."""

from dataclasses import dataclass

import torch

from stages.core.units import GIB
from stages.engines.options import EngineOptions


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes."""

    kv_cache: float
    prefixes: float  # of the KV cache, that may hold prompts which no running row uses
    features: float

    @classmethod
    def of(cls, options: EngineOptions, device: torch.device) -> "MemoryBudget":
        defaults = [2 * GIB, GIB / 4, GIB / 8]  # on a CPU, pages that were never used take up no memory
        if device.type == "cuda":
            torch.cuda.empty_cache()
            unused, total = torch.cuda.mem_get_info(device)
            # Engines that share a GPU start together, so each keeps to its share and not to what it finds free.
            free = min(unused, options.gpu_share * total - torch.cuda.memory_allocated(device))
            defaults = [0.7 * free, total, 0.03 * free]  # the rest is for activations
        asked = options.kv_cache_gb, options.prefix_cache_gb, options.feature_cache_gb
        return cls(*(default if gb is None else gb * GIB for gb, default in zip(asked, defaults, strict=True)))
