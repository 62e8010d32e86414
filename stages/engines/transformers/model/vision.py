"""Runs the vision tower over tiles, apart from the language model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stages.core.cache import SizedCache
from stages.core.errors import UsageError
from stages.core.meter import Meter
from stages.core.request import Request, Tile
from stages.engines.transformers.model import tiles
from stages.engines.transformers.model.cpu_threads import ThreadGroups


@dataclass(frozen=True)
class Features:
    """One tile's share of `get_image_features`' output."""

    main: Tensor
    deep: list[Tensor]  # for models that also feed the image to their first layers


def mismatch(tokens: int | str, features: int | str) -> str:
    return (
        f"the processor gives {tokens} image tokens where the model makes {features} image features. "
        "Most likely the checkpoint's processor config disagrees with its model config (patch_size, image_seq_len, "
        "num_additional_image_tokens, vision_feature_select_strategy), or model.processor changes the image size"
    )


class Vision:
    def __init__(self, model: Any, budget: float, meter: Meter) -> None:
        self._recent: SizedCache[bytes, Features] = SizedCache(
            budget, lambda features: sum(part.nbytes for part in (features.main, *features.deep))
        )
        self._model = model
        self._meter = meter
        self._encode = getattr(model, "get_image_features", None) or model.base_model.get_image_features
        self._hidden_size = model.get_input_embeddings().weight.shape[1]
        # Values of `pixel_values` in one call. On a CPU, a small call keeps its activations in the cache.
        self._batch_values = 2**26 if model.device.type == "cuda" else 2**20
        self._output_type: Any = None
        self._as_list = False
        self._thread_groups = ThreadGroups(torch.get_num_threads() if model.device.type == "cpu" else 1)

    def encoder_outputs(self, wanted: list[Tile], like: Request) -> dict[str, Any]:
        """What the model's `forward` takes as `mm_encoder_outputs`."""
        found = {tile.key: known for tile in wanted if (known := self._recent.get(tile.key))}
        new = list({tile.key: tile for tile in wanted if tile.key not in found}.values())
        batches = self._batches(new)
        for batch, outputs in zip(
            batches, self._thread_groups.map(lambda batch: self._run(batch, like), batches), strict=True
        ):
            for tile, encoded in zip(batch, outputs, strict=True):
                found[tile.key] = encoded
                self._recent.put(tile.key, encoded)
        self._meter.count("tiles_reused", len(wanted) - len(new))
        features = [found[tile.key] for tile in wanted]
        main = [feature.main for feature in features]
        output = self._output_type(pooler_output=main if self._as_list else torch.cat(main))
        if features[0].deep:
            output.deepstack_features = list(zip(*(feature.deep for feature in features), strict=True))
        return {"image": output}

    def forget(self) -> None:
        self._recent.clear()

    def shrink(self, wanted: list[Tile]) -> bool:
        """Halves the largest call that these tiles would make, unless they already go one by one."""
        sizes = [sum(tile.pixels.size for tile in batch) for batch in self._batches(wanted) if len(batch) > 1]
        if sizes:
            self._batch_values = max(sizes) // 2
        return bool(sizes)

    def _batches(self, wanted: list[Tile]) -> list[list[Tile]]:
        batches: list[list[Tile]] = []
        room = 0
        for tile in wanted:
            if tile.pixels.size > room or tile.pixels.shape[1:] != batches[-1][0].pixels.shape[1:]:
                batches.append([])
                room = self._batch_values
            batches[-1].append(tile)
            room -= tile.pixels.size
        return batches

    def _run(self, batch: list[Tile], like: Request) -> list[Features]:
        inputs = tiles.join(batch, like, self._model.device)
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        output = self._encode(**inputs, return_dict=True)
        self._output_type, self._as_list = type(output), not isinstance(output.pooler_output, Tensor)
        self._meter.count("tiles_encoded", len(batch))
        mains = _by_tile(output.pooler_output, len(batch))
        deeps = [_by_tile(layer, len(batch)) for layer in getattr(output, "deepstack_features", None) or []]
        for tile, main in zip(batch, mains, strict=True):
            if main.numel() != tile.tokens * self._hidden_size:
                raise UsageError(mismatch(tile.tokens, main.numel() // self._hidden_size))
        # Copies, since a view would keep the whole batch alive.
        return [Features(main.clone(), [deep[index].clone() for deep in deeps]) for index, main in enumerate(mains)]


def _by_tile(features: Any, count: int) -> list[Tensor]:
    if isinstance(features, Tensor):
        return list(features.chunk(count))
    return list(features) if len(features) == count else list(torch.cat(list(features)).chunk(count))
