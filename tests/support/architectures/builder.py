"""From a recipe to a checkpoint folder."""

import inspect
import re

import torch
import transformers as tf
from transformers.models.auto import image_processing_auto, modeling_auto, processing_auto, video_processing_auto

from tests.support.architectures import shrinking
from tests.support.architectures.recipe import merged, square
from tests.support.models import families

TURN_START, TURN_END = "<|turn|>", "<|end_of_turn|>"
TEMPLATE = """
{%- for turn in messages -%}
  {{- '<|turn|>' ~ turn.role ~ '\n' -}}
  {%- for part in turn.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor -%}
  {{- '<|end_of_turn|>\n' -}}
{%- endfor -%}
{{- '<|turn|>assistant\n' if add_generation_prompt else '' -}}
"""
TOKEN_KEY = re.compile(r"([a-z][a-z_]*)_token_(?:id|index)")


def save(model_type, recipe, folder):
    parts = {"text_config": recipe.text, "vision_config": recipe.vision}
    changes = merged(recipe.config, {key: part for key, part in parts.items() if part})
    config_class = tf.CONFIG_MAPPING[model_type]
    settings = shrinking.settings(config_class(**recipe.start), changes)
    names = token_names(settings) | recipe.tokens
    names = {name: token for name, token in names.items() if token}
    words = tokenizer(names, recipe)
    config = config_class(**resolved(pointed(settings, changes, names, words), words))
    processor = make_processor(model_type, recipe, config, names, words)

    model_class = getattr(tf, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(config)
        randomise(model, recipe.gain)
        stops = [words.convert_tokens_to_ids(TURN_END), words.eos_token_id]
        silence(model, sorted(set(words.added_tokens_decoder) - set(stops)))
        ids = {"eos_token_id": stops, "pad_token_id": words.pad_token_id, "bos_token_id": words.bos_token_id}
        model.generation_config = model.generation_config_class(**ids | resolved(recipe.generation, words))
        if recipe.finish:
            recipe.finish(model, processor)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def token_names(settings):
    names = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    for key, value in settings.items():
        if isinstance(value, dict):
            names |= token_names(value)
        elif match := TOKEN_KEY.fullmatch(str(key)):
            names[f"{match[1]}_token"] = f"<{match[1]}>"
    return names


def tokenizer(names, recipe):
    specials = list(dict.fromkeys([*names.values(), TURN_START, TURN_END, *recipe.specials]))
    usual = {
        name: token for name, token in names.items() if name in tf.PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES
    }
    extra = {name: token for name, token in names.items() if name not in usual}
    for token in recipe.last:  # left out of the training, they are appended in the order of their names
        name = next(name for name in extra if extra[name] == token)
        extra[name] = extra.pop(name)
    words = families.tokenizer(
        [token for token in specials if token not in recipe.last], recipe.bos, extra_special_tokens=extra, **usual
    )
    words.model_input_names = ["input_ids", "attention_mask"]
    return words


def pointed(settings, changes, names, words):
    """With the tokenizer's ids and size, wherever the recipe has not set them."""
    result = dict(settings)
    for key, value in settings.items():
        match = TOKEN_KEY.fullmatch(str(key))
        if isinstance(value, dict):
            result[key] = pointed(value, changes.get(key) or {}, names, words)
        elif key in changes:
            continue
        elif match and f"{match[1]}_token" in names:
            result[key] = words.convert_tokens_to_ids(names[f"{match[1]}_token"])
        elif key in ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size") and value:
            result[key] = len(words)
    return result


def resolved(value, words):
    if isinstance(value, dict):
        return {key: resolved(item, words) for key, item in value.items()}
    return value(words) if inspect.isfunction(value) else value


def named_class(name, mapping, model_type):
    name = name or mapping[model_type]
    return getattr(tf, name if isinstance(name, str) else name.get("torchvision") or name["pil"])


def make_processor(model_type, recipe, config, names, words):
    processor_class = named_class(recipe.processor, processing_auto.PROCESSOR_MAPPING_NAMES, model_type)
    takes = inspect.signature(processor_class.__init__).parameters
    vision = getattr(config, "vision_config", None)
    template = recipe.template or TEMPLATE.replace("IMAGE", recipe.image.format(**names))
    # Some processors drop their template, or refuse one, so the tokenizer has it too.
    words.chat_template = "{{ bos_token }}" * recipe.bos + template.strip()
    arguments = {"tokenizer": words} | ({"chat_template": words.chat_template} if "chat_template" in takes else {})
    for key, source in ("patch_size", vision), ("vision_feature_select_strategy", config):
        if key in takes and hasattr(source, key):
            arguments[key] = getattr(source, key)
    if "image_processor" in takes and "image_processor" not in recipe.arguments:
        kind = named_class(recipe.image_processor, image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES, model_type)
        arguments["image_processor"] = kind(**pixel_sizes(kind, config, vision) | resolved(recipe.pixels, words))
    if "video_processor" in takes and "video_processor" not in recipe.arguments:
        kind = named_class(recipe.video_processor, video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES, model_type)
        arguments["video_processor"] = kind()
    return processor_class(**arguments | resolved(recipe.arguments, words))


def pixel_sizes(kind, config, vision):
    """The image processor's arguments that follow from the config."""
    default = kind().to_dict()
    side, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    side = side[0] if isinstance(side, list | tuple) else side
    sizes, edges = {}, set(default.get("size") or ())
    if type(patch) is type(default.get("patch_size")) is int:
        sizes["patch_size"] = patch
    if "merge_size" in default and edges == {"shortest_edge", "longest_edge"}:  # areas: from 4 to 24 tokens
        token = (sizes.get("patch_size", default["patch_size"]) * default["merge_size"]) ** 2
        sizes["size"] = {"shortest_edge": 4 * token, "longest_edge": 24 * token}
    elif side and edges in ({"height", "width"}, {"shortest_edge"}, {"longest_edge"}):
        sizes["size"] = dict.fromkeys(edges, side)
    if side and default.get("crop_size"):
        sizes["crop_size"] = square(side)
    if hasattr(config, "image_grid_pinpoints"):
        sizes["image_grid_pinpoints"] = config.image_grid_pinpoints
    return sizes


def randomise(model, gain):
    """The usual small weights give one token for ever, and a gate or a sink that starts at zero would hide itself."""
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point():
                continue
            if isinstance(module, torch.nn.Embedding):
                weight.normal_(0, 1 / float(getattr(module, "embed_scale", 1)))
            elif sum(size > 1 for size in weight.shape) > 1:
                convolution = isinstance(module, torch.nn.modules.conv._ConvNd)
                weight.normal_(0, gain * (weight[0].numel() if convolution else weight.shape[-1]) ** -0.5)
            elif "bias" in name or "norm" in f"{path}{type(module).__name__}".lower():
                weight.add_(torch.randn_like(weight), alpha=0.05)
            elif not weight.any() or not weight.isfinite().all():
                weight.normal_(0, 1)


def silence(model, ids):
    """A trained model does not reply with image placeholders, so their logits are kept out of the lead."""
    head = model.get_output_embeddings()
    if isinstance(head, torch.nn.Linear):
        head.weight[[token for token in ids if token < len(head.weight)]] = 0
