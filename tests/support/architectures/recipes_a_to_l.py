"""The recipes of the model types from a to l."""

import transformers as tf

from tests.support.architectures.recipe import HEAD, TOWER_WIDTH, WIDTH, WINDOW, Recipe, multi_axis, square, token_id

SLIDING, FULL = "sliding_attention", "full_attention"
TILED = {"crop_to_patches": True, "max_patches": 4}


def any_resolution(side):
    return {"image_grid_pinpoints": [[side, 2 * side], [2 * side, side], [2 * side, 2 * side], [side, 3 * side]]}


LLAVA = Recipe(bos=True, image="<image>\n", arguments={"num_additional_image_tokens": 1})
LLAVA_NEXT = LLAVA.but(config=any_resolution(56))
QWEN_STYLE = Recipe(
    tokens={"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    image="{vision_start_token}{image_token}{vision_end_token}",
)
GLM = Recipe(
    text=multi_axis(2, 1, 1, partial_rotary_factor=0.5),
    tokens={"video_start_token": "<|begin_of_video|>", "video_end_token": "<|end_of_video|>"},
    image="{image_start_token}{image_token}{image_end_token}",
)
GLM_46 = GLM.but(processor="Glm46VProcessor")
GEMMA_4 = Recipe(
    # The last two layers read the keys and values of the two before them.
    text={"num_hidden_layers": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"global_head_dim": 2 * HEAD, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"use_bidirectional_attention": "vision", "final_logit_softcapping": 4.0},
    vision={"patch_size": 4},
    tokens={"video_token": "<|video|>", "audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
    bos=True,
    pixels={"max_soft_tokens": 70},
    arguments={"feature_extractor": lambda _: tf.Gemma4AudioFeatureExtractor(), "image_seq_length": 70},
)
GEMMA_4_TOWER = {"model_type": "gemma4_vision", "position_embedding_size": 128}
GEMMA_4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
TILE_MARKS = tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
IDEFICS_MARKS = ("<image>", "<fake_token_around_image>", "<end_of_utterance>")

RECIPES = {
    "gemma3": Recipe(
        config={"mm_tokens_per_image": 16},
        vision={"vision_use_head": False},
        bos=True,
        image="{boi_token}",
        arguments={"image_seq_length": 16},
    ),
    "gemma4": GEMMA_4.but(
        text=GEMMA_4_EXPERTS | {"enable_moe_block": True, "hidden_size_per_layer_input": 8}, vision=GEMMA_4_TOWER
    ),
    "glm46v": GLM,
    "glm4v": GLM,
    "glm4v_moe": GLM.but(image_processor="Glm4vImageProcessor", video_processor="Glm4vVideoProcessor"),
    "glm_ocr": GLM_46.but(
        text=multi_axis(2, 3, 3, partial_rotary_factor=1.0),
        image_processor="Glm46VImageProcessor",
        video_processor="Glm46VVideoProcessor",
    ),
    "glmga": GLM_46,
    "idefics3": Recipe(
        specials=(*IDEFICS_MARKS, "<global-img>", *TILE_MARKS),
        vision={"patch_size": 8},
        pixels={"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        arguments={"image_seq_len": 4},
    ),
    "internvl": Recipe(
        vision={"image_size": [56, 56]},
        tokens={"context_image_token": "<image>", "start_image_token": "<img>", "end_image_token": "</img>"}
        | {"video_token": "<video>"},
        pixels=TILED,
        arguments={"image_seq_length": 4},
    ),
    "lfm2_vl": Recipe(
        text={"layer_types": ["conv", FULL, "conv", FULL], "block_multiple_of": 16},
        vision={"vision_use_head": False},
        tokens={"image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"},
        specials=("<|img_thumbnail|>", *(f"<|img_{mark[1:-1]}|>" for mark in TILE_MARKS)),
        bos=True,
        pixels={"tile_size": 64, "max_tiles": 4, "min_image_tokens": 2, "max_image_tokens": 6},
    ),
    "llama4": Recipe(
        text={"floor_scale": 8, "attn_scale": 0.5, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2},
        vision={"intermediate_size": 4 * TOWER_WIDTH}
        | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 48),
        tokens={"image_token": "<|patch|>", "boi_token": "<|image_start|>", "eoi_token": "<|image_end|>"},
        specials=("<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>"),
        bos=True,
        image="<|image|>",
        pixels={"max_patches": 4},
    ),
    "llava": LLAVA,
    "llava_next": LLAVA_NEXT,
    "llava_next_video": LLAVA_NEXT,
    "llava_onevision": Recipe(config=any_resolution(56), arguments={"num_image_tokens": 16}),
    "llava_onevision1_5": QWEN_STYLE.but(pixels={"temporal_patch_size": 1}),
}
NOT_BUILT = {}
