"""The recipes of the model types from a to l."""

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.architectures.recipe import HEAD, TOWER_WIDTH, WIDTH, Recipe, multi_axis, named, square, token_id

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
    # The mechanisms of all its sizes at once. The last two layers read the keys and values of the two before them.
    text={"num_hidden_layers": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"global_head_dim": 2 * HEAD, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"use_bidirectional_attention": "vision", "final_logit_softcapping": 4.0},
    vision={"patch_size": 4},
    tokens=named("audio", "boa", "eoa") | {"video_token": "<|video|>"},
    bos=True,
    pixels={"max_soft_tokens": 70},
    arguments={"feature_extractor": lambda _: tf.Gemma4AudioFeatureExtractor(), "image_seq_length": 70},
)
GEMMA_4_TOWER = {"model_type": "gemma4_vision", "position_embedding_size": 128}
GEMMA_4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
TILE_MARKS = tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
IDEFICS_MARKS = ("<image>", "<fake_token_around_image>", "<end_of_utterance>")

EXPERT_LAYERS = ["dense", "sparse", "sparse", "sparse"]
LATENT_ATTENTION = {"num_key_value_heads": 4}  # it has no grouped heads
GRANITE_SCALES = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5}
GRANITE_SCALES |= {"attention_multiplier": 0.2}
SAM = {"image_size": 128, "window_size": 3}
# For a model whose number of image tokens is fixed: as many patches as the published one, but small, and in windows.
FINE_SAM = {"image_size": 128, "patch_size": 2, "window_size": 8, "global_attn_indexes": []}
CODES = 64  # in the codebook of a model that turns an image into tokens
QUANTISER = {"latent_channels": TOWER_WIDTH, "channel_multiplier": [1, 1, 1, 1], "attn_resolutions": []}
INKLING = Recipe(
    text={"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": HEAD}
    | {"d_rel": 4, "rel_extent": 24, "log_scaling_n_floor": 8},
)
INKLING_2 = INKLING.but(
    text={"n_layers_per_attn_res_block": 2, "final_logit_softcapping": 4.0},
    vision={"posemb_grid_size": 4, "projection_hidden_dim": 48},
)
# These processors put the one image ahead of the text by themselves.
CAPTIONER = Recipe(image="", image_counts=(1,))
QUERYING = CAPTIONER.but(
    config={"image_token_index": token_id("<image>")},
    tokens={"image_token": None},
    specials=("<image>",),
    arguments={"num_query_tokens": 8},
)
DEEPSEEK_VL = Recipe(vision={"vision_use_head": False}, bos=True, arguments={"num_image_tokens": 16})


def ask_for_token_types(model, processor):
    processor.tokenizer.init_kwargs["return_mm_token_type_ids"] = True


def fuyu_tokenizer(words):
    """The processor cuts a leading space off an image's tokens, so they must be ordinary pieces that get one."""
    vocabulary = words.get_vocab()
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in sorted(vocabulary, key=vocabulary.get)]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([token for token in words.get_added_vocab() if token.startswith("<")])
    marks = {name: getattr(words, name) for name in ("bos_token", "eos_token", "pad_token")}
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=words.chat_template, **marks)


def vocabulary(words):
    return words.get_vocab()


def vocabulary_size(more=0):
    return lambda words: len(words) + more


RECIPES = {
    "apertus1p5": Recipe(
        config={"image_token_offset": vocabulary_size(), "audio_token_offset": vocabulary_size(CODES)}
        | {"audio_config": {"num_filters": 2, "codebook_dim": TOWER_WIDTH}},
        text={"vocab_size": vocabulary_size(2 * CODES), "output_vocab_size": vocabulary_size()}
        | {"rope_parameters": {"original_max_position_embeddings": 64}},
        vision=QUANTISER,
        tokens=named("boi", "eoi", "image_wrapper", "eol", "boa", "eoa"),
        bos=True,
        pixels={"spatial_factor": 8, "size": {"min_pixels": 16 * 16, "max_pixels": 48 * 48}},
        arguments={"feature_extractor": lambda _: tf.WavTokenizerFeatureExtractor()},
    ),
    "aria": Recipe(
        start={"text_config": {"model_type": "aria_text"}},
        config={"projector_patch_to_query_dict": {49: 4, 196: 8}},
        text={"moe_topk": 2},
        vision={"model_type": "idefics3_vision", "image_size": 980, "patch_size": 70},
        arguments={"size_conversion": {490: 4, 980: 8}},
    ),
    "aya_vision": Recipe(
        tokens={"image_token": "<|IMG_PATCH|>"},
        specials=("<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_LINE_BREAK|>"),
        bos=True,
        image="<image>",
        pixels=TILED,
        arguments={"img_size": 56, "downsample_factor": 2},
    ),
    "blip": CAPTIONER.but(gain=0.8),
    "blip-2": QUERYING,
    "chameleon": Recipe(
        config={"vocabulary_map": vocabulary, "vq_config": QUANTISER | {"resolution": 32}},
        tokens=named("boi", "eoi", "sep"),
        specials=tuple(f"IMGIMG{''.join(chr(ord('A') + int(digit)) for digit in str(code))}Z" for code in range(CODES)),
        bos=True,
        pixels={"size": {"shortest_edge": 32}, "crop_size": square(32)},
        arguments={"image_seq_length": 16},
    ),
    "cohere2_vision": Recipe(
        vision={"vision_use_head": False},
        tokens=named("boi", "eoi", "img_line_break"),
        bos=True,
        pixels=TILED | {"patch_size": 2},
    ),
    "cohere_compass": Recipe(
        text={"layer_types": [SLIDING, FULL] * 2, "logit_scale": 0.5}
        | {"rope_parameters": {SLIDING: multi_axis(4, 2, 2)["rope_parameters"], FULL: None}},
        tokens={name: token.upper() for name, token in QWEN_STYLE.tokens.items()},
        image=QWEN_STYLE.image,
    ),
    "cosmos3_edge": QWEN_STYLE.but(text=multi_axis(4, 2, 2), finish=ask_for_token_types),
    "cosmos3_omni": QWEN_STYLE.but(text=multi_axis(4, 2, 2), processor="Qwen3VLProcessor"),
    "deepseek_ocr2": Recipe(
        text={"mlp_layer_types": EXPERT_LAYERS, "num_experts_per_tok": 2},
        vision={"sam_config": FINE_SAM | {"downsample_channels": [16, TOWER_WIDTH]}},
        bos=True,
        pixels={"size": square(128), "tile_size": 96, "max_patches": 2},
        arguments={"patch_size": 2},
    ),
    "deepseek_vl": DEEPSEEK_VL,
    "deepseek_vl_hybrid": DEEPSEEK_VL.but(
        config={"high_res_vision_config": SAM}, pixels={"high_res_size": square(128)}
    ),
    "diffusion_gemma": GEMMA_4.but(
        config={"canvas_length": 8},
        generation={"return_dict_in_generate": False, "max_denoising_steps": 4},
        text=GEMMA_4_EXPERTS,
        vision=GEMMA_4_TOWER,
        image_processor="Gemma4ImageProcessor",
        video_processor="Gemma4VideoProcessor",
    ),
    "dots3_note": Recipe(
        config={
            "audio_config": {"adapter_input_size": TOWER_WIDTH, "adapter_out_dim": WIDTH, "downsample_hidden_size": 4}
        },
        text=LATENT_ATTENTION
        | {"use_dsa": True, "head_dim": HEAD + 8, "swa_head_dim": 32, "swa_qk_nope_head_dim": 24}
        | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_v_head_dim": HEAD}
        | {"swa_q_lora_rank": 24, "swa_kv_lora_rank": 24},
        vision={"adapter_in_dim": TOWER_WIDTH, "adapter_out_dim": WIDTH},
        tokens={"image_token": "<|imgpad|>", "video_token": "<|video_pad|>", "audio_token": "<|audio_comp_pad|>"},
        pixels={"temporal_patch_size": 1},
        arguments={"feature_extractor": lambda _: tf.Dots3NoteFeatureExtractor()},
    ),
    "emu3": Recipe(
        config={"vocabulary_map": vocabulary, "vq_config": QUANTISER | {"latent_channels": 4, "embed_dim": 4}},
        tokens=named("boi", "eoi", "image_wrapper", "eof"),
        specials=("<|extra_200|>", "<|extra_201|>", *(f"<|visual token {code:06}|>" for code in range(CODES))),
        pixels={"min_pixels": 16 * 16, "max_pixels": 48 * 48},
    ),
    "ernie4_5_vl_moe": Recipe(
        text=multi_axis(3, 3, 2) | {"moe_intermediate_size": [32, 16]},
        image="{image_start_token}{image_token}{image_end_token}",
        arguments={"video_processor": lambda _: tf.Ernie4_5_VLMoeVideoProcessor(draw_on_frames=False)},
    ),
    "exaone4_5": Recipe(vision={"window_size": 56}),
    "fast_vlm": Recipe(
        vision={"hidden_size": 64, "model_args": {"embed_dims": [8, 8, 16, 32, 32], "layers": [1, 1, 1, 1, 1]}},
        processor="LlavaProcessor",
        image_processor="CLIPImageProcessor",
        pixels={"size": {"shortest_edge": 256}, "crop_size": square(256)},
        arguments={"patch_size": 64},
    ),
    "florence2": CAPTIONER.but(
        gain=0.8,
        vision={"depths": [1] * 4, "embed_dim": [8, 16, 16, 32], "num_heads": [2] * 4, "num_groups": [2] * 4}
        | {"window_size": 2, "projection_dim": WIDTH},
        pixels={"size": square(96), "do_center_crop": False, "image_seq_length": 10},
    ),
    "fuyu": Recipe(
        tokens={"image_token": "|SPEAKER|", "bos_token": "<s>"},
        specials=("|NEWLINE|", "<0x04>"),
        image="",
        pixels={"size": square(120)},
        arguments={"tokenizer": fuyu_tokenizer},
        image_counts=(0, 1),
    ),
    "gemma3": Recipe(
        config={"mm_tokens_per_image": 16},
        vision={"vision_use_head": False},
        bos=True,
        image="{boi_token}",
        arguments={"image_seq_length": 16},
    ),
    "gemma3n": Recipe(
        config={"vision_soft_tokens_per_image": 16}
        | {"audio_config": {"vocab_offset": token_id("<eoa>"), "vocab_size": 2, "conf_num_hidden_layers": 1}},
        text={"num_hidden_layers": 6, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "laurel_rank": 8}
        | {"intermediate_size": [96] * 6, "activation_sparsity_pattern": [0.95] * 2 + [0.0] * 4}
        | {"final_logit_softcapping": 4.0, "vocab_size_per_layer_input": token_id("<eoi>")},
        vision={"hidden_size": 2048, "vocab_offset": token_id("<eoi>"), "vocab_size": 2}
        | {"architecture": "mobilenetv5_base"}
        | {"model_args": {"encoder": True, "channel_multiplier": 0.01, "msfa_output_resolution": 4}},
        last=("<eoi>", "<image>", "<eoa>", "<audio>"),  # the towers embed these, not the language model
        bos=True,
        pixels={"size": square(64)},
        arguments={"feature_extractor": lambda _: tf.Gemma3nAudioFeatureExtractor(), "image_seq_length": 16},
    ),
    "gemma4": GEMMA_4.but(
        text=GEMMA_4_EXPERTS | {"enable_moe_block": True, "hidden_size_per_layer_input": 8}, vision=GEMMA_4_TOWER
    ),
    "gemma4_unified": GEMMA_4.but(
        vision={"model_type": "gemma4_unified_vision", "mm_embed_dim": WIDTH, "output_proj_dims": WIDTH},
        arguments={"feature_extractor": lambda _: tf.Gemma4UnifiedAudioFeatureExtractor()},
    ),
    "git": CAPTIONER.but(gain=0.8),
    "glm46v": GLM,
    "glm4v": GLM,
    "glm4v_moe": GLM.but(image_processor="Glm4vImageProcessor", video_processor="Glm4vVideoProcessor"),
    "glm5_next": GLM.but(
        text=LATENT_ATTENTION | {"index_kpool": 4}, pixels={"min_image_tokens": 4, "max_image_tokens": 24}
    ),
    "glm_ocr": GLM_46.but(
        text=multi_axis(2, 3, 3, partial_rotary_factor=1.0),
        image_processor="Glm46VImageProcessor",
        video_processor="Glm46VVideoProcessor",
    ),
    "glmga": GLM_46,
    "got_ocr2": Recipe(
        vision=FINE_SAM,
        tokens={"image_token": "<imgpad>"},
        specials=("<img>", "</img>", "<|im_start|>", "<|im_end|>"),
        image="<img><imgpad></img>\n",
        image_counts=(1,),
    ),
    "granite4_vision": LLAVA_NEXT.but(
        config=any_resolution(128)
        | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0], [-2, 1]], "spatial_target_layers": [0, 1, 2, 3]},
        text=GRANITE_SCALES,
        vision={"hidden_size": 64},
        arguments={"downsample_rate": "1/2"},
    ),
    "granite_docling": Recipe(
        text=GRANITE_SCALES,
        vision={"scale_factor": 2},
        specials=(*IDEFICS_MARKS, "<global-img>", *TILE_MARKS),
        pixels=TILED,
        arguments={"image_seq_len": 4},
    ),
    "hunyuan_vl": Recipe(
        config={"im_start_id": token_id("<img>"), "im_end_id": token_id("</img>"), "im_newline_id": token_id("<line>")},
        text=multi_axis(2, 2, 2, 2, rope_type="dynamic", alpha=10.0, factor=1.0) | {"head_dim": HEAD},
        vision={"max_image_size": 128},
        tokens={"image_start_token": "<img>", "image_end_token": "</img>"},
        specials=("<line>",),
        image="<img><image></img>",
    ),
    "hy_v4_vl": QWEN_STYLE.but(text=LATENT_ATTENTION | multi_axis(2, 1, 1), vision={"max_image_size": 128}),
    "hyperclovax_vision_v2": Recipe(text=GRANITE_SCALES, vision={"window_size": 56}),
    "idefics": Recipe(
        config={"use_resampler": True, "cross_layer_interval": 2, "qk_layer_norms": True}
        | {"perceiver_config": {"resampler_depth": 1, "resampler_n_heads": 2, "resampler_head_dim": HEAD}},
        specials=IDEFICS_MARKS,
        image="",
        pixels={"image_size": 56},
        arguments={"image_size": 56},
    ),
    "idefics2": Recipe(
        config={"image_token_id": token_id("<image>")}
        | {"perceiver_config": {"hidden_size": WIDTH, "resampler_n_heads": 4, "resampler_head_dim": HEAD}},
        tokens={"image_token": None},
        specials=IDEFICS_MARKS,
        bos=True,
        image="<image>",
        pixels={"size": {"longest_edge": 128, "shortest_edge": 64}, "do_image_splitting": True},
        arguments={"image_seq_len": 8},
    ),
    "idefics3": Recipe(
        specials=(*IDEFICS_MARKS, "<global-img>", *TILE_MARKS),
        vision={"patch_size": 8},
        pixels={"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        arguments={"image_seq_len": 4},
    ),
    "inkling2": INKLING_2,
    "inkling2_loop": INKLING_2.but(
        text={"num_hidden_layers": 6, "loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_gate_rank": 8}
    ),
    "inkling_mm_model": INKLING.but(
        vision={"num_hidden_layers": 4}, arguments={"feature_extractor": lambda _: tf.InklingFeatureExtractor()}
    ),
    "instructblip": QUERYING.but(
        config={"qformer_config": {"max_position_embeddings": 4096}},
        arguments={"qformer_tokenizer": lambda words: words},
    ),
    "internvl": Recipe(
        vision={"image_size": [56, 56]},
        tokens={"context_image_token": "<image>", "start_image_token": "<img>", "end_image_token": "</img>"}
        | {"video_token": "<video>"},
        pixels=TILED,
        arguments={"image_seq_length": 4},
    ),
    "janus": Recipe(
        config={"vq_config": QUANTISER | {"projection_dim": WIDTH, "image_token_embed_dim": WIDTH}},
        vision={"projection_dim": WIDTH, "num_image_tokens": 16},
        tokens=named("boi", "eoi"),
        bos=True,
        arguments={"num_image_tokens": 16},
    ),
    "kimi_k25": Recipe(
        config={"projection_hidden_size": TOWER_WIDTH},
        text=LATENT_ATTENTION
        | {"head_dim": 8}
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 64.0,
                "original_max_position_embeddings": 64,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            }
        },
        vision={"pos_emb_height": 4, "pos_emb_width": 4},
        image=QWEN_STYLE.image,
        pixels={"max_patches": 96},
    ),
    "kosmos-2": CAPTIONER.but(
        config={"latent_query_num": 64},
        text={"vocab_size": vocabulary_size(16)},  # the processor adds its tags
        tokens={"unk_token": "<unk>"},
        processor="Kosmos2Processor",
        arguments={"num_patch_index_tokens": 4},
    ),
    "kosmos-2.5": CAPTIONER.but(
        tokens=named("boi", "eoi", "image"),
        processor="Kosmos2_5Processor",
        vision={"num_hidden_layers": 1},  # the processor always asks for 4,096 patches
        arguments={"num_image_tokens": 8},
    ),
    "lfm2_vl": Recipe(
        text={"layer_types": ["conv", FULL, "conv", FULL], "block_multiple_of": 16},
        vision={"vision_use_head": False},
        tokens={"image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"},
        specials=("<|img_thumbnail|>", *(f"<|img_{mark[1:-1]}|>" for mark in TILE_MARKS)),
        bos=True,
        pixels={"tile_size": 64, "max_tiles": 4, "min_image_tokens": 2, "max_image_tokens": 6},
    ),
    "lfm3_vl": QWEN_STYLE,
    "lighton_ocr": Recipe(
        vision={"image_size": 140},
        tokens={"image_break_token": "<break>", "image_end_token": "</image>"},
        pixels={"patch_size": 14},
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
NOT_BUILT = {
    "evolla": "it takes proteins, not images",
    "instructblipvideo": "it takes videos, not images",
}
