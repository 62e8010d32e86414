"""Makes a default config small, going by the names of its keys."""

import transformers as tf

from tests.support.architectures.recipe import HEAD, TOWER_WIDTH, WIDTH, WINDOW, merged


def table(sizes):
    return {key: size for keys, size in sizes.items() for key in keys.split()}


WIDTHS = "hidden_size d_model embed_dim"
DEPTHS = "num_hidden_layers depth layers num_layers n_layers encoder_layers decoder_layers"
HEADS = "num_attention_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads"
ANYWHERE = table(
    {
        "out_hidden_size text_hidden_size word_embed_proj_dim": WIDTH,
        "intermediate_size intermediate_size_mlp ffn_dim mlp_dim encoder_ffn_dim decoder_ffn_dim": 96,
        "projector_hidden_size projection_intermediate_size alignment_intermediate_size": 48,
        "moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size": 32,
        "encoder_hidden_size output_channels": TOWER_WIDTH,
        "head_dim v_head_dim qk_nope_head_dim index_head_dim kv_lora_rank query_pre_attn_scalar": HEAD,
        "linear_head_dim linear_key_head_dim linear_value_head_dim": HEAD,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
        "linear_num_heads linear_num_value_heads": 4,
        "index_n_heads": 32,  # with few, keys tie at a score of 0, and which of them `topk` takes is not defined
        "num_key_value_heads linear_num_key_heads num_experts_per_tok top_k_experts moe_k": 2,
        "n_group topk_group first_k_dense_replace": 1,
        "sliding_window sliding_window_size attention_chunk_size": WINDOW,
        "index_topk": 16,
        "num_query_tokens latent_query_num resampler_n_latents": 8,
        "base_channels": 32,
        "num_res_blocks": 1,
        "codebook_size num_embeddings": 64,
    }
)
LANGUAGE = ANYWHERE | table({WIDTHS: WIDTH, DEPTHS: 4, HEADS: 4, "max_position_embeddings": 4096})
TOWER = ANYWHERE | table({WIDTHS: TOWER_WIDTH, DEPTHS: 2, HEADS: 2, "num_position_embeddings num_patches": 16})
LAYER_INDEXES = {"fullatt_block_indexes": [1], "global_attn_indexes": [1], "deepstack_visual_indexes": [0, 1]}
# Worked out again from the other keys.
DERIVED = {"per_layer_config", "qk_head_dim", "moe_layers", "full_attn_idxs", "transformers_version"}
LANGUAGE_PARTS = {"text_config", "decoder", "encoder"}


def settings(default, changes, language=True):
    """The arguments for a small config of the same class as `default`."""
    sizes = LANGUAGE if language else TOWER
    values = {key: value for key, value in default.to_dict().items() if key not in DERIVED}
    depth_key = next((key for key in DEPTHS.split() if key in values), None)
    small, changes = {}, dict(changes)
    for key, value in values.items():
        part = getattr(default, key, None) if isinstance(value, dict) else None
        wanted = changes.get(key, {})
        if isinstance(wanted, dict) and wanted.get("model_type") not in (None, getattr(part, "model_type", None)):
            part = tf.AutoConfig.for_model(wanted["model_type"])
        if isinstance(part, tf.PreTrainedConfig) and isinstance(wanted, dict):
            value = settings(part, changes.pop(key, {}), language and key in LANGUAGE_PARTS)
        elif key in sizes and type(value) is int and value > 0:
            value = sizes[key]
        elif key in LAYER_INDEXES:
            value = LAYER_INDEXES[key]
        elif depth_key and isinstance(value, list) and len(value) == values[depth_key] > 4:
            kinds = list(dict.fromkeys(value))  # one entry a layer: each kind takes its turn
            value = [kinds[layer % len(kinds)] for layer in range(changes.get(depth_key, sizes[depth_key]))]
        elif key == "image_size" and type(value) is type(values.get("patch_size")) is int:
            value = 4 * changes.get("patch_size", values["patch_size"])
        elif key == "tie_word_embeddings":  # with random weights, a tied head repeats the last token
            value = False
        small[key] = value
    return merged(small, changes)
