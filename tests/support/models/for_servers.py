"""Writes SmolVLM-256M into a folder, in the forms that real servers load: `python -m` this, with the folder.

`vision/` and `text/` are checkpoints, with and without the vision tower. `text.gguf` and `tower.gguf` are the same
two halves for llama.cpp and Ollama. The tower takes one tile of 256 pixels, a quarter of the work of its own 512.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import gguf
from transformers import AutoModelForImageTextToText, AutoProcessor, LlamaForCausalLM, PreTrainedTokenizerFast

SIDE = 256


def main(folder, name="HuggingFaceTB/SmolVLM-256M-Instruct"):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    tile = {"longest_edge": SIDE}
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, size=tile, max_image_size=tile)
    processor.image_seq_len = (SIDE // model.config.vision_config.patch_size // model.config.scale_factor) ** 2
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=processor.tokenizer.backend_tokenizer,
        bos_token=processor.tokenizer.bos_token,
        eos_token="<end_of_utterance>",
        chat_template=processor.chat_template,
    )
    text = LlamaForCausalLM(model.config.text_config)
    text.model, text.lm_head, text.generation_config = model.model.text_model, model.lm_head, model.generation_config
    for part, place in ((model, "vision"), (processor, "vision"), (text, "text"), (tokenizer, "text")):
        part.save_pretrained(folder / place)
    with writing(folder / "text.gguf", "llama") as out:
        add_text_model(out, text)
        add_tokenizer(out, tokenizer)
    with writing(folder / "tower.gguf", "clip") as out:
        add_tower(out, model, processor.image_processor)


@contextmanager
def writing(path, architecture):
    yield (out := gguf.GGUFWriter(path, architecture))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def add_tensors(out, tensors, architecture, layers):
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, tensor in tensors.items():
        out.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.contiguous().numpy())


def add_text_model(out, model):
    config, tensors = model.config, model.state_dict()
    out.add_context_length(config.max_position_embeddings)
    out.add_block_count(config.num_hidden_layers)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, tensor in tensors.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers a head's two halves
            tensors[name] = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    add_tensors(out, tensors, gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)


def add_tokenizer(out, tokenizer):
    tokens, added = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), tokenizer.get_added_vocab()
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    out.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    out.add_bos_token_id(tokenizer.bos_token_id)
    out.add_eos_token_id(tokenizer.eos_token_id)
    out.add_add_bos_token(False)
    out.add_chat_template(tokenizer.chat_template)


def add_tower(out, model, processor):
    config = model.config.vision_config
    out.add_type("projector")
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    out.add_vision_image_size(SIDE)
    out.add_vision_patch_size(config.patch_size)
    out.add_vision_block_count(config.num_hidden_layers)
    out.add_vision_embedding_length(config.hidden_size)
    out.add_vision_feed_forward_length(config.intermediate_size)
    out.add_vision_head_count(config.num_attention_heads)
    out.add_vision_attention_layernorm_eps(config.layer_norm_eps)
    out.add_vision_use_gelu(True)
    out.add_vision_projection_dim(model.config.text_config.hidden_size)
    out.add_vision_projector_scale_factor(model.config.scale_factor)
    out.add_vision_image_mean(list(processor.image_mean))
    out.add_vision_image_std(list(processor.image_std))
    tensors = {name: t for name, t in model.state_dict().items() if "vision_model" in name or "connector" in name}
    positions, step = "model.vision_model.embeddings.position_embedding.weight", config.image_size // SIDE
    grid = tensors[positions].unflatten(0, (config.image_size // config.patch_size, -1))
    tensors[positions] = grid[::step, ::step].flatten(0, 1)
    add_tensors(out, tensors, gguf.MODEL_ARCH.MMPROJ, config.num_hidden_layers)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
