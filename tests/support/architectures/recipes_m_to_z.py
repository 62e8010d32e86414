"""The recipes of the model types from m to z."""

from functools import partial

import transformers as tf

from tests.support.architectures.recipe import HEAD, TOWER_WIDTH, WIDTH, WINDOW, Recipe, multi_axis, square, token_id
from tests.support.architectures.recipes_a_to_l import (
    FULL,
    IDEFICS_MARKS,
    LLAVA,
    QWEN_STYLE,
    SLIDING,
    TILE_MARKS,
    TILED,
)

LINEAR, INDEXED = "linear_attention", "indexed_attention"


def named(*names):
    return {f"{name}_token": f"<{name}>" for name in names}


def yarn(**more):
    """Its original context is shorter than most prompts."""
    return {"rope_parameters": {"original_max_position_embeddings": 32, "factor": 128.0, **more}}


def keep_weight_names(model, _processor):
    """Those that saving gives by default are not loaded again for this model type."""
    model.save_pretrained = partial(model.save_pretrained, save_original_format=False)


QWEN_2 = QWEN_STYLE.but(text=multi_axis(2, 3, 3))
QWEN_3 = QWEN_STYLE.but(text=multi_axis(4, 2, 2, mrope_interleaved=True))
QWEN_3_5 = QWEN_STYLE.but(
    text=multi_axis(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.25) | {"head_dim": 2 * HEAD}
)
QWEN_4 = QWEN_3_5.but(
    text={"hc_lowrank": 8, "indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 2 * HEAD}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4}
)
QWEN_4_NGRAMS = QWEN_4.but(
    text={"ple_layer_ids": [1], "ple_embed_dim": WIDTH, "number_of_conv_states": 3, "heads_per_ngram": 2}
    | {"ngram_vocab_size_base": 200, "make_ngram_vocab_size_divisible_by": 8, "split_ngram_parts": 2}
)
OMNI = {
    "config": {"audio_config": {"output_dim": WIDTH}},
    "tokens": {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"}
    | {"audio_bos_token": "<audio_start>", "audio_eos_token": "<audio_end>"},
    "image_processor": "Qwen2VLImageProcessor",
    "video_processor": "Qwen2VLVideoProcessor",
    "arguments": {"feature_extractor": lambda _: tf.WhisperFeatureExtractor()},
}
MINICPM = Recipe(
    config={"insert_layer_id": 0},
    text=QWEN_3_5.text,
    vision={"patch_size": 4},
    tokens=named("image_start", "image_end", "slice_start", "slice_end", "image_id_start", "image_id_end"),
    pixels={"scale_resolution": 32, "max_slice_nums": 2},
)
PIXTRAL = Recipe(
    vision={"patch_size": 8, "image_size": 96},
    tokens={"image_token": "[IMG]"},
    specials=("[IMG_BREAK]", "[IMG_END]"),
    bos=True,
    pixels={"patch_size": square(8)},
    arguments={"spatial_merge_size": 2},
)
MOLMO = Recipe(
    config={"adapter_config": {"vision_feature_layer": [1, 0]}},
    vision={"image_size": [32, 32], "patch_size": 8},
    tokens={"image_token": "<|image|>", "video_token": "<|video|>", "low_res_image_start_token": "<low_res_im_start>"}
    | {"image_start_token": "<im_start>", "image_end_token": "<im_end>", "image_patch_token": "<im_patch>"}
    | {"image_col_token": "<im_col>", "image_low_res_token": "<im_low>"},
    bos=True,
    pixels={"max_crops": 4, "overlap_margins": [1, 1]},
).but(config={"image_patch_id": token_id("<im_patch>")})
MOLMO_POINTS = {
    "point_patch_id": "point_patch",
    "point_subpatch_id": "point_subpatch",
    "point_loc_id": "point_location",
}
MOLMO_POINTS |= {"seg_mask_id": "segmentation_mask", "center_patch_id": "center_patch"}
MUSE = Recipe(
    config={"out_hidden_size": 4 * TOWER_WIDTH},
    text={"final_logit_softcapping": 1.0},
    vision={"pos_emb_height": 4, "pos_emb_width": 4},
    tokens={"image_token": "<|patch|>", "video_token": "<|video|>"},
    specials=("<|image_start|>", "<|image_end|>"),
    bos=True,
    pixels={"max_image_tokens": 24},
)
OVIS_MARKS = ("<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>")
GEMMA_3_IMAGES = Recipe(bos=True, image="{boi_token}", arguments={"image_seq_length": 16})

RECIPES = {
    "minicpm_ocr": MINICPM,
    "minicpmv4_6": MINICPM,
    "minicpmv4_7": MINICPM.but(
        config={
            f"{name}_id": token_id(f"<{name}>") for name in ("image_start", "image_end", "slice_start", "slice_end")
        }
        | {"newline_id": lambda words: words.encode("\n")[0]}
    ),
    "minimax_m3_vl": Recipe(
        text={"layer_types": [FULL, INDEXED] * 2, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
        | {"dense_intermediate_size": 96, "shared_intermediate_size": 32, "swiglu_limit": 2.0}
        | {"rotary_dim": HEAD // 2, "rope_parameters": {"partial_rotary_factor": 0.5}}
        | {"index_n_heads": 2, "index_block_size": 4, "index_topk_blocks": 4},
        tokens={"image_token": "]<]image[>[", "video_token": "]<]video[>["},
        specials=("]<]start of image[>[", "]<]end of image[>["),
    ),
    "mistral3": PIXTRAL,
    "mistral_large4": PIXTRAL.but(
        text=yarn()
        | {"num_key_value_heads": 4, "final_logit_softcapping": 4.0, "no_rope_layers": [1, 1, 1, 0]}
        | {
            "indexer_types": ["full", "full", "shared", "full"],
            "index_n_heads": 32,
        },  # with few heads, many scores tie at zero
    ),
    "mllama": Recipe(
        text={"cross_attention_layers": [1]},
        vision={"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 2 * TOWER_WIDTH},
        bos=True,
    ),
    "molmo2": MOLMO,
    "molmo3": MOLMO.but(
        config={key: token_id(f"<{name}>") for key, name in MOLMO_POINTS.items()}
        | {"image_low_res_id": token_id("<im_low>"), "point_query_dims": [16, 16, 16]}
        | {"subpatch_hidden_size": 16, "patch_position_embedding_size": 16},
        tokens=named(*MOLMO_POINTS.values()),
    ),
    "muse_glimmer": MUSE,
    "muse_spark": MUSE.but(
        config={"audio_config": {"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1], "num_hidden_layers": 4}},
        text={"moe_hidden_size": 32},
        arguments={"feature_extractor": lambda _: tf.MuseSparkFeatureExtractor()},
    ),
    "nemotron_h_omni": Recipe(
        config={"vision_hidden_size": TOWER_WIDTH},
        text={"mamba_num_heads": 8, "mamba_head_dim": HEAD, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16}
        | {"moe_shared_expert_intermediate_size": 32, "layers_block_type": [LINEAR, FULL, "moe", LINEAR, FULL, "mlp"]},
        vision={"max_img_size": 256},
        specials=("<img>", "</img>"),
        pixels={"min_num_patches": 16, "max_num_patches": 96},
        arguments={"feature_extractor": lambda _: tf.ParakeetFeatureExtractor()},
    ),
    "ovis2": Recipe(
        config={"image_token_id": token_id("<IMG_ATOM>"), "hidden_size": WIDTH}
        | {"visual_indicator_token_ids": token_id(list(OVIS_MARKS))},
        vision={"vocab_size": 64, "hidden_stride": 2},
        specials=("<IMG_ATOM>", *OVIS_MARKS),
        pixels=TILED,
        arguments={"image_seq_length": 4},
    ),
    "ovis2_5": Recipe(vision={"vocab_size": 64}),
    "paddleocr_vl": QWEN_2,
    "paligemma": Recipe(
        config={"projection_dim": WIDTH},
        text={"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
        image_processor="SiglipImageProcessor",
        pixels={"image_seq_length": 16},
        image_counts=(1, 2, 3),
    ),
    "perception_lm": Recipe(
        start={"vision_config": {"architecture": "vit_pe_core_large_patch14_336"}},
        config={"projector_pooling_ratio": 2},
        vision={"model_args": {"embed_dim": TOWER_WIDTH, "depth": 2, "num_heads": 2, "img_size": [56, 56]}},
        bos=True,
        pixels={"tile_size": 56, "max_num_tiles": 4},
        arguments={"patch_size": 14},
        image_counts=(0, 1),  # its processor cannot stack images that have different numbers of tiles
    ),
    "pp_chart2table": Recipe(
        vision={"window_size": 3, "image_size": 256},
        tokens={"image_token": "<imgpad>"},
        image="{image_token}" * 16,  # its processor expands nothing
        image_counts=(1,),
    ),
    "qianfan_ocr": Recipe(
        vision={"image_size": [56, 56]},
        tokens=named("start_image", "end_image")
        | dict.fromkeys(("image_token", "context_image_token"), "<IMG_CONTEXT>"),
        image="<image>",
        pixels=TILED,
        arguments={"image_seq_length": 4},
    ),
    "qwen2_5_omni_thinker": QWEN_2.but(**OMNI).but(
        config={"vision_start_token_id": token_id("<|vision_start|>")},
        vision={"window_size": 56},
        processor="Qwen2_5OmniProcessor",
    ),
    "qwen2_5_vl": QWEN_2.but(vision={"window_size": 56}),
    "qwen2_vl": QWEN_2.but(vision={"hidden_size": WIDTH}),
    "qwen3_5": QWEN_3_5,
    "qwen3_5_moe": QWEN_3_5,
    "qwen3_omni_moe_thinker": QWEN_3.but(**OMNI).but(
        config={"vision_start_token_id": token_id("<|vision_start|>"), "audio_config": {"downsample_hidden_size": 8}},
        processor="Qwen3OmniMoeProcessor",
    ),
    "qwen3_vl": QWEN_3,
    "qwen3_vl_moe": QWEN_3.but(image_processor="Qwen2VLImageProcessor", video_processor="Qwen3VLVideoProcessor"),
    "qwen4": QWEN_4,
    "qwen4_exp": QWEN_4_NGRAMS,
    "qwen4_moe": QWEN_4_NGRAMS,
    # Its own processor discards the prompt, and writes one row for each safety policy.
    "shieldgemma2": GEMMA_3_IMAGES.but(
        config={"mm_tokens_per_image": 16},
        vision={"vision_use_head": False},
        processor="Gemma3Processor",
        finish=keep_weight_names,
    ),
    "smolvlm": Recipe(
        specials=(*IDEFICS_MARKS, "<global-img>", *TILE_MARKS),
        vision={"patch_size": 8},
        pixels={"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        arguments={"image_seq_len": 4},
    ),
    "step3p7": Recipe(
        text={"layer_types": [FULL, SLIDING] * 2, "sliding_window": WINDOW, "num_sliding_attention_heads": 6}
        | {"share_expert_dim": 32, "swiglu_limits": [0.0, 2.0, 0.0, 2.0], "swiglu_limits_shared": [0.0, 2.0, 0.0, 2.0]}
        | {
            "rope_parameters": {
                FULL: {"partial_rotary_factor": 0.5},
                SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            }
        },
        vision={"patch_size": 4, "image_size": 64},
        tokens={"image_token": "<im_patch>"},
        specials=("<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>"),
        bos=True,
        pixels={"patch_size": 32, "vision_patch_size": 4},
    ),
    "t5gemma2": GEMMA_3_IMAGES.but(
        config={"encoder": {"mm_tokens_per_image": 16, "vision_config": {"vision_use_head": False}}},
        pixels={"size": square(64)},
    ),
    "unlimited_ocr": Recipe(
        text={"num_key_value_heads": 4},
        vision={"sam_config": {"image_size": 128, "window_size": 3, "downsample_channels": [16, TOWER_WIDTH]}},
        bos=True,
        pixels={"size": square(128), "tile_size": 64, "maximum_pad_value": 64, "max_patches": 4},
    ),
    "video_llama_3": QWEN_STYLE,
    "video_llava": LLAVA,
    "vipllava": LLAVA.but(
        config={"vision_feature_layers": [-2, 0]}, arguments={"vision_feature_select_strategy": "default"}
    ),
    "vision-encoder-decoder": Recipe(  # as Donut, whose prompt starts the decoder
        start={"encoder": {"model_type": "donut-swin"}, "decoder": {"model_type": "mbart"}},
        config={
            "encoder": {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "hidden_size": TOWER_WIDTH}
            | {"image_size": 64, "window_size": 4},
            "decoder": {"is_decoder": True, "add_cross_attention": True},
        },
        tokens={"forced_eos_token": None},
        bos=True,
        image="",
        processor="DonutProcessor",
        image_processor="DonutImageProcessor",
        pixels={"size": square(64)},
        image_counts=(1,),
    ),
}
NOT_BUILT = {
    "mistral4": "it is a language model with no vision tower and no processor",
    "pi0": "it makes a robot's actions, and no text",
    "pi05": "it makes a robot's actions, and no text",
    "pix2struct": "it takes no prompt: its processor draws a text onto the image, or starts the reply with it",
    "pp_formulanet": "it takes no prompt: its processor accepts images only",
    "udop": "its processor needs each word's box on the page, from the caller or from Tesseract",
}
