"""Real models' shapes and preprocessing, with no download. The tokenizers are the tests' small ones."""

from typing import Any

import transformers

from tests.support.models.families import GEMMA_TEMPLATE, QWEN_TEMPLATE, TEXT, VISION, gemma3_tokenizer, qwen_tokenizer


def gemma_4b(tiny: bool = False) -> tuple[Any, Any]:
    """The config and the processor. `tiny` keeps the token counts, at a size that a CPU can run."""
    words = gemma3_tokenizer()
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    side = 224 if tiny else 896
    config = transformers.Gemma3Config(
        text_config=TEXT | {"vocab_size": len(words), "head_dim": 16} if tiny else text,
        vision_config=(VISION if tiny else vision) | {"image_size": side, "patch_size": 14, "vision_use_head": False},
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
    )
    pixels = transformers.Gemma3ImageProcessor(size={"height": side, "width": side})
    return config, transformers.Gemma3Processor(pixels, words, chat_template=GEMMA_TEMPLATE.strip())


def qwen3_5_4b(tiny: bool = False) -> tuple[Any, Any]:
    """Three of every four layers are recurrent."""
    words, token_ids = qwen_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    text = {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32, "num_key_value_heads": 4}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
    if tiny:
        text = TEXT | {"vocab_size": len(words), "max_position_embeddings": 8192, "num_hidden_layers": 4}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 48}
    config = transformers.Qwen3_5Config(
        text_config=text | {"head_dim": 256, "rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=True,
        **token_ids,
    )
    pixels = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 256**2, "longest_edge": 4096**2})
    videos = transformers.Qwen3VLVideoProcessor()
    return config, transformers.Qwen3VLProcessor(pixels, words, videos, chat_template=QWEN_TEMPLATE.strip())
