"""The engine's CPU half: the model's own processor, on a rendered prompt and decoded images."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image

from stages.core.cache import SizedCache
from stages.core.errors import RowError, UsageError, did_you_mean, first_line
from stages.core.generation import GenerationOptions
from stages.core.meter import Meter
from stages.core.record import Media, Record
from stages.core.request import Array, Layout, Request, Tile
from stages.core.thinking import Thinking
from stages.core.units import MIB
from stages.engines.options import ModelOptions
from stages.engines.transformers import internals
from stages.engines.transformers.model import tiles
from stages.engines.transformers.preprocess.control_tokens import unescaped
from stages.engines.transformers.preprocess.placement import places_images, takes_rows_of_images
from stages.engines.transformers.preprocess.prefix_chunks import chunks_of
from stages.engines.transformers.preprocess.probe import PROBE_TEXT, probe_image
from stages.engines.transformers.preprocess.videos import VideoProcessing
from stages.media.pan_and_scan import PanAndScanOptions, announce_crops, crop_boxes
from stages.media.views import View, views_of

_CACHE_BYTES = 128 * MIB
_CACHE_TOKENS = 2**16
_UNSCALED = {"do_rescale": False, "do_normalize": False}
# A row alone has no padding, and is not trained on.
_UNUSED = ("input_ids", "attention_mask", "labels", "video_metadata")


class Preprocess:
    name = "preprocess"

    def __init__(
        self, processor: Any, config: Any, marker: str, model: ModelOptions, generation: GenerationOptions, meter: Meter
    ) -> None:
        self._processor = processor
        self._marker = marker
        self._arguments = _checked(model.processor, processor)
        self._generation = generation
        self._meter = meter
        self.tokenizer = processor.tokenizer
        self.vocabulary: int = getattr(config.get_text_config(), "vocab_size", 0)
        self.context: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.image_token_id: int | None = getattr(config, "image_token_id", None)
        if self.image_token_id is None:
            self.image_token_id = getattr(processor, "image_token_id", None)
        self._places_images = places_images(processor)
        self._recent: SizedCache[Hashable, tuple[list[Tile], str]] = SizedCache(
            _CACHE_BYTES, lambda entry: sum(tile.pixels.nbytes for tile in entry[0])
        )
        self._recent_texts: SizedCache[Hashable, Any] = SizedCache(
            _CACHE_TOKENS, lambda outputs: len(outputs["input_ids"][0])
        )
        self._image_arguments: dict[str, Any] | None = None  # as the processor hands them to its image step
        if getattr(processor.image_processor, "do_pan_and_scan", None):
            raise UsageError(
                "the checkpoint's processor config turns pan and scan on: remove that, and set pan_and_scan.enabled"
            )
        self._layout = Layout.OPAQUE
        self._levels: Array | None = None
        self._channels_together = False
        self._borrowed: Callable[[View], tuple[list[Tile], str]] | None = None
        self.thinking: Thinking | None = None
        self.videos: VideoProcessing | None = None  # if the model takes clips
        self._flat_images = not (self._places_images or takes_rows_of_images(processor, marker))
        self._token_inputs = self._find_token_inputs()
        self._one_image = False
        self._choose_transport()

    def __call__(self, record: Record) -> None:
        prompt = announce_crops(record.prompt, self._marker, [len(picture.crops) for picture in record.images])
        views = views_of(record.images)
        if self._one_image and len(views) > 1:
            crops = ", with its crops" if len(views) > len(record.images) else ""
            raise RowError("image_count", f"this model takes one image a row, and the row has {len(views)}{crops}")
        try:
            request = self._request(prompt, views, record.videos if self.videos else [])
        except (ValueError, RuntimeError, ArithmeticError, IndexError, MemoryError) as error:
            raise RowError(
                "processor_refused", f"the model's processor refuses this row: {first_line(error)}"
            ) from None
        request = replace(request, candidates=record.candidates)
        self._check(request)
        self._warn(request, options := record.generation or self._generation)
        record.prompt = unescaped(prompt)
        if self.context and (room := self.context - len(request.token_ids)) < options.max_new_tokens:
            options = options.model_copy(update={"max_new_tokens": room})
        # The processor picks a clip's frames, so only its outputs tell what the model gets.
        image_key = _digest([view.key for view in views], request.opaque_inputs if record.videos else {})
        request = replace(request, image_token_id=self.image_token_id, image_key=image_key)
        request = replace(request, thinking=self.thinking and self.thinking.after(prompt, record.reply_start))
        key = _digest((image_key, request.token_ids, record.reply_start), request.token_inputs)
        record.request = replace(
            request, id=record.id, options=options, chunks=chunks_of(request), key=key, reply_start=record.reply_start
        )

    def probe_request(self) -> Request:
        """The same image and text for every job."""
        return self._request(self._marker + PROBE_TEXT, [View(Media(sha256="probe", pixels=probe_image()))])

    def borrow_image_step(self, step: Callable[[View], tuple[list[Tile], str]]) -> bool:
        """Takes each view's tiles and placeholder text from `step`, provided that the token ids stay the same."""
        if self._layout is Layout.OPAQUE:
            return False
        prompt = f"{self._marker} and {self._marker}"
        own, self._borrowed = self._request(prompt, _probe_views()), step
        if self._request(prompt, _probe_views()).token_ids != own.token_ids:
            self._borrowed = None
        return bool(self._borrowed)

    def marker_ids(self) -> list[int]:
        """One image's marker, before the processor has expanded it."""
        return self._processor.tokenizer.encode(self._marker, add_special_tokens=False)

    def decode(self, token_ids: list[int]) -> str:
        runs = [
            (is_image, list(run)) for is_image, run in groupby(token_ids, lambda token: token == self.image_token_id)
        ]
        decode = self._processor.tokenizer.decode
        return "".join(f"[{decode(run[:1])}*{len(run)}]" if is_image else decode(run) for is_image, run in runs)

    def note_cost_of(self, pan_and_scan: PanAndScanOptions) -> None:
        """Tells the user if the model, too, gives a long image more than one look."""
        if not pan_and_scan.enabled:
            return
        wide, small = (Media(sha256=str(size), pixels=Image.new("RGB", size)) for size in ((1800, 600), (300, 300)))
        crops = [View(wide, box) for box in crop_boxes(1800, 600, pan_and_scan)]
        square, alone, *rest = (self._request(self._marker, [view]) for view in (View(small), View(wide), *crops))
        if crops and (len(alone.tiles) > 1 or alone.image_tokens != square.image_tokens):
            together = alone.image_tokens + sum(crop.image_tokens for crop in rest)
            splits = getattr(self._processor.image_processor, "do_image_splitting", False)
            self._meter.notice(
                f"This model tiles images by itself, and does so for each crop too: an 1800x600 image costs "
                f"{alone.image_tokens:,} image tokens alone, and {together:,} with its {len(crops)} crops."
                + (" model.processor.do_image_splitting=false turns its own tiling off." if splits else "")
            )

    def _warn(self, request: Request, options: GenerationOptions) -> None:
        tokenizer = self._processor.tokenizer
        bos = tokenizer.bos_token
        if bos and "".join(tokenizer.decode(request.token_ids[:4]).split()).startswith(bos * 2):
            self._meter.notice(f"The prompt starts with a doubled BOS: {bos} twice.")
        if self.context and len(request.token_ids) + options.max_new_tokens > 0.9 * self.context:
            self._meter.notice(
                f"A prompt and max_new_tokens come near or over the model's context of {self.context:,} tokens, "
                "where the reply is cut."
            )

    def _check(self, request: Request) -> None:
        length = len(request.token_ids)
        if not length:
            raise RowError("empty_prompt", "the prompt has no tokens")
        length += max((len(candidate.token_ids) for candidate in request.candidates), default=0)
        if self.context and length >= self.context:
            raise RowError("too_long", f"the prompt has {length:,} tokens, and the model's context {self.context:,}")
        found, wanted = request.image_tokens, sum(tile.tokens for tile in request.tiles)
        if request.layout is not Layout.OPAQUE and found != wanted:
            raise RowError(
                "image_tokens",
                f"the prompt has {found} image tokens for {wanted} image features: "
                "most likely its text holds an image token of its own",
            )

    def _request(self, prompt: str, views: list[View], clips: Sequence[Media] = ()) -> Request:
        found: list[Tile]
        if clips and self.videos:
            outputs, found = self.videos(prompt, [view.pixels() for view in views], list(clips), self._arguments), []
        else:
            outputs, found = self._process(prompt, views)
        token_ids = np.asarray(outputs["input_ids"][0]).tolist()
        rest = {name: value for name, value in outputs.items() if name not in _UNUSED and value is not None}
        token_inputs = {name: np.asarray(rest.pop(name)[0]) for name in self._token_inputs if name in rest}
        rest = {name: tiles.as_array(value) for name, value in rest.items()}
        count = token_ids.count(self.image_token_id)
        layout = Layout.OPAQUE if clips else self._layout
        return Request("", token_ids, self._generation, layout, found, self._levels, token_inputs, rest, count)

    def _process(self, prompt: str, views: list[View]) -> tuple[Any, list[Tile]]:
        """The processor's outputs, apart from the pixels that are in the tiles."""
        tokenizer = self._processor.tokenizer
        if self._places_images:
            prompt = prompt.replace(self._marker, "")
        # The rule of `apply_chat_template(tokenize=True)`: the tokenizer adds its tokens unless the template did.
        has_bos = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        arguments = self._arguments | ({"add_special_tokens": False} if has_bos else {})
        if self._layout is Layout.OPAQUE or not views:
            pixels = [view.pixels() for view in views]
            images = (pixels if self._flat_images else [pixels]) if views else None
            return self._processor(text=prompt, images=images, return_tensors="pt", **arguments), []
        return self._process_by_view(prompt, views, arguments)

    def _process_by_view(self, prompt: str, views: list[View], arguments: dict[str, Any]) -> tuple[Any, list[Tile]]:
        """Runs the processor's image step one view at a time, apart from its text step, so that neither is repeated."""
        if self._image_arguments is None:
            self._text_step(self._marker, views[:1], arguments, None)
            self._recent.clear()
        prepared = [self._prepare(view, self._image_arguments or {}) for view in views]
        placeholders = tuple(placeholder for _, placeholder in prepared)
        if (outputs := self._recent_texts.get((prompt, placeholders))) is None:
            outputs = self._text_step(prompt, views, arguments, placeholders)
            self._recent_texts.put((prompt, placeholders), outputs)
        return outputs, [tile for view_tiles, _ in prepared for tile in view_tiles]

    def _text_step(
        self, prompt: str, views: list[View], arguments: dict[str, Any], placeholders: tuple[str, ...] | None
    ) -> Any:
        def process_images(_images: Any, **image_arguments: Any) -> tuple[dict[str, Any], list[str]]:
            self._image_arguments = image_arguments
            return {}, list(placeholders or (self._prepare(view, image_arguments)[1] for view in views))

        with internals.image_step_replaced(self._processor, process_images):  # elsewhere it only counts the images
            return self._processor(text=prompt, images=[[view.picture.pixels for view in views]], **arguments)

    def _prepare(self, view: View, arguments: dict[str, Any]) -> tuple[list[Tile], str]:
        if self._borrowed:
            return self._borrowed(view)
        key = view.key
        if known := self._recent.get(key):
            self._meter.count("preprocessing_saved")
            return known
        as_bytes = self._levels is not None
        outputs, (placeholder,) = self._image_step(view.pixels(), arguments | (_UNSCALED if as_bytes else {}))
        tokens = placeholder.count(self._processor.tokenizer.convert_ids_to_tokens(self.image_token_id))
        found = tiles.split(outputs, self._layout, tokens, as_bytes, hashlib.sha256(repr(key).encode()).digest())
        self._recent.put(key, (found, placeholder))
        return found, placeholder

    def _image_step(self, image: Image.Image, arguments: dict[str, Any]) -> Any:
        stacked = None if self._channels_together and self._layout is Layout.TILES else "pt"
        with internals.channels_kept_together(self._processor) if self._channels_together else nullcontext():
            return internals.process_images(self._processor, [[image]], **arguments | {"return_tensors": stacked})

    def _probe(self, text: str) -> Any:
        """The processor's outputs for one image and this text."""
        try:
            return self._process(self._marker + text, _probe_views()[:1])[0]
        except Exception as error:
            raise UsageError(f"model.processor: the processor fails on a plain image: {first_line(error)}") from error

    def _find_token_inputs(self) -> list[str]:
        """The outputs that have an entry for each token. In one prompt, another could be that long by chance."""
        short, long = self._probe("a"), self._probe("a b c d")
        if np.shape(short.get("input_ids")) == np.shape(long.get("input_ids")):
            name = type(self._processor).__name__
            raise UsageError(f"model.name: this model cannot be prompted: {name} puts no text into its input_ids")
        return [
            name
            for name in short
            if all(getattr(outputs[name], "shape", ())[:2] == outputs["input_ids"].shape for outputs in (short, long))
        ]

    def _choose_transport(self) -> None:
        """Picks the most compact form that gives back, bit for bit, the untouched processor's output on two images."""
        views, prompt = _probe_views(), f"{self._marker} and {self._marker}"
        try:
            whole = self._request(prompt, views)
        except Exception:  # each processor refuses in its own way
            self._one_image = True
            return
        if self._places_images and whole.token_ids == self._request(prompt, views[:1]).token_ids:
            self._one_image = True  # the second image would be left out, or taken for another row's
            return
        layout = tiles.layout_of(whole.opaque_inputs)
        if layout is Layout.OPAQUE or self.image_token_id is None:
            return
        for as_bytes, self._channels_together in ((True, layout is not Layout.PATCHES), (True, False), (False, False)):
            try:
                self._layout, self._levels = layout, self._find_levels() if as_bytes else None
                if _same(self._request(prompt, views), whole):
                    return
            except Exception:  # a processor that is built otherwise
                continue
            finally:
                self._recent.clear()
        self._layout, self._levels = Layout.OPAQUE, None

    def _find_levels(self) -> Array:
        images = self._processor.image_processor
        names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
        settings = [self._arguments.get(name, getattr(images, name)) for name in names]
        ramp = torch.arange(256, dtype=torch.uint8).repeat(1, 3, 1, 1)  # [1, 3, 1, 256]
        hashable = [tuple(value) if isinstance(value, list) else value for value in settings]
        return images.rescale_and_normalize(ramp, *hashable).float().view(3, 256).numpy()


def _digest(plain: object, arrays: dict[str, Array]) -> bytes:
    digest = hashlib.sha256(repr((plain, {name: np.shape(array) for name, array in arrays.items()})).encode())
    for array in arrays.values():
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.digest()


def _probe_views() -> list[View]:
    noise = np.random.default_rng(0)
    images = [Image.fromarray(noise.integers(0, 256, shape, dtype=np.uint8)) for shape in [(97, 301, 3), (530, 131, 3)]]
    return [View(Media(sha256=f"probe {n}", pixels=image)) for n, image in enumerate(images)]


def _same(ours: Request, whole: Request) -> bool:
    mine, theirs = (tiles.model_inputs(request, torch.device("cpu")) for request in (ours, whole))
    counted = sum(tile.tokens for tile in ours.tiles) == ours.image_tokens
    return counted and mine.keys() == theirs.keys() and all(torch.equal(mine[k], theirs[k]) for k in mine)


def _checked(arguments: dict[str, Any], processor: Any) -> dict[str, Any]:
    """The processor itself would only log an argument that it does not know."""
    known = set(getattr(processor.image_processor.valid_kwargs, "__annotations__", ())) - {"return_tensors", "device"}
    for name in arguments.keys() - known:
        hint = did_you_mean(name, known) or f"; it takes {', '.join(sorted(known))}"
        raise UsageError(f"model.processor: this model's image processor has no setting {name}{hint}")
    return arguments
