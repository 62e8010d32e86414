"""What sets one architecture apart from what the builder assumes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

WIDTH, TOWER_WIDTH, HEAD = 64, 32, 16  # of the language model, of every other part, and of an attention head
WINDOW = 12  # shorter than most images, let alone a prompt


@dataclass(frozen=True)
class Recipe:
    """A value in `config`, `pixels` or `arguments` may be a function, which is called with the tokenizer."""

    # Laid over the shrunk default config. A part with another `model_type` starts from that type's defaults.
    config: dict = field(default_factory=dict)
    start: dict = field(default_factory=dict)  # for a config class that cannot be made with no arguments
    text: dict = field(default_factory=dict)  # short for config["text_config"]
    vision: dict = field(default_factory=dict)  # short for config["vision_config"]

    # The tokenizer's named tokens. Each `x_token_id` or `x_token_index` of the config is pointed at `x_token`, which
    # is `<x>` unless it is given here. None leaves the name out.
    tokens: dict = field(default_factory=dict)
    specials: tuple = ()  # control tokens with no name
    last: tuple = ()  # named tokens that must end the vocabulary, in this order
    bos: bool = False  # whether the template writes a BOS, and the tokenizer adds one
    image: str = "{image_token}"  # what the template writes for an image; it may use the names of tokens
    template: str | None = None  # a whole template, in place of the usual one

    # Class names, for where transformers' auto mappings have none.
    processor: str | None = None
    image_processor: str | None = None
    video_processor: str | None = None
    pixels: dict = field(default_factory=dict)  # the image processor's arguments
    arguments: dict = field(default_factory=dict)  # the processor's, including parts such as `feature_extractor`

    gain: float = 1.5  # of the random weights; a model that normalises its residual stream forgets its input at 1.5
    generation: dict = field(default_factory=dict)
    finish: Callable | None = None  # called with the model and the processor, just before they are saved
    image_counts: tuple = (0, 1, 2, 3)

    def but(self, **changes):
        """A copy, in which dicts are merged and other fields replaced."""
        return replace(self, **merged({key: getattr(self, key) for key in changes}, changes))


def merged(base, changes):
    both = {key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)}
    return base | changes | {key: merged(base[key], changes[key]) for key in both}


def named(*names):
    return {f"{name}_token": f"<{name}>" for name in names}


def token_id(token):
    return lambda words: words.convert_tokens_to_ids(token)


def square(side):
    return {"height": side, "width": side}


def multi_axis(*sections, **more):
    """Rotary positions with these numbers of frequencies for each axis. A low base makes them all turn."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}
