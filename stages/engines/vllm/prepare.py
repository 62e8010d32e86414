"""The last step of the engine's CPU half: the images in the form that vLLM's model takes.

The token ids stay those of the model's own processor. vLLM's processor sees one image at a time and no text, and its
result is then placed at that image's tokens.
"""

import hashlib
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from vllm.exceptions import VLLMClientError
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import ProcessorInputs, TimingContext
from vllm.utils.jsontree import json_iter_leaves

from stages.core.cache import SizedCache
from stages.core.errors import RowError, UsageError, first_line
from stages.core.record import Record
from stages.core.request import Array
from stages.core.units import MIB
from stages.engines.transformers.model.vision import mismatch
from stages.engines.transformers.processing.preprocess import Preprocess
from stages.media.views import View, views_of

_CACHE_BYTES = 128 * MIB


class PlacedImage(NamedTuple):
    key: str  # of its content, by which vLLM's encoder and prefix caches know it
    inputs: Any
    positions: Array  # of its tokens in the prompt


class Prepare:
    name = "preprocess"

    def __init__(self, arguments: Any, preprocess: Preprocess) -> None:
        try:
            self._processor = MULTIMODAL_REGISTRY.create_processor(arguments.create_model_config())
        except Exception as error:  # vLLM raises many exception types for a model that it does not serve
            raise UsageError(f"model.engine: vLLM cannot use {arguments.model}: {first_line(error)}") from error
        self._marker = preprocess.marker_ids()
        self._image_token = preprocess.image_token_id
        self._recent: SizedCache[Hashable, tuple[Any, int]] = SizedCache(
            _CACHE_BYTES,
            lambda entry: sum(getattr(leaf, "nbytes", 0) for leaf in json_iter_leaves(entry[0].get_data())),
        )

    def __call__(self, record: Record) -> None:
        request = record.request
        assert request is not None
        positions = np.flatnonzero(np.array(request.token_ids) == self._image_token)
        images, used = [], 0
        for view in views_of(record.images):
            key = hashlib.sha256(repr(view.key).encode()).hexdigest()
            inputs, tokens = self._recent.get(key) or self._process(view, key)
            images.append(PlacedImage(key, inputs, positions[used : used + tokens]))
            used += tokens
        if used != len(positions):
            raise RowError("image_tokens", mismatch(len(positions), used))
        counted = [replace(tile, pixels=np.empty(0)) for tile in request.tiles]
        record.request = replace(request, tiles=counted, opaque_inputs={}, chunks=[], payload=images)

    def _process(self, view: View, key: str) -> tuple[Any, int]:
        try:
            items = self._processor.info.parse_mm_data({"image": [view.pixels()]})
            made = self._processor.apply(ProcessorInputs(self._marker, items, {"image": [key]}), TimingContext(False))
        except (ValueError, RuntimeError, VLLMClientError) as error:
            raise RowError("processor_refused", f"vLLM's processor refuses an image: {first_line(error)}") from None
        (inputs,), (place,) = made["mm_kwargs"]["image"], made["mm_placeholders"]["image"]
        result = inputs, place.get_num_embeds()
        self._recent.put(key, result)
        return result
