"""Gemma 3 4B's shapes and preprocessing, with no download. The tokenizer is the tests' small one."""

from typing import Any

import transformers

from tests.families import GEMMA_TEMPLATE, TEXT, VISION, gemma3_tokenizer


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
