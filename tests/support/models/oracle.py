"""What transformers itself gives for a chat, with none of our code."""

import copy
from functools import cache

import torch
import transformers as tf


@cache
def processor(name):
    loaded = tf.AutoProcessor.from_pretrained(name)
    loaded.chat_template = loaded.chat_template or loaded.tokenizer.chat_template  # older processors drop theirs
    return loaded


@cache
def model(name):
    return tf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).eval()


def inputs(name, chat, template_arguments=None, **processor_arguments):
    continued = chat[-1]["role"] == "assistant"
    if hasattr(processor(name), "multi_page"):  # GOT-OCR2 takes a chat's images only as the pages of one document
        processor_arguments["multi_page"] = True
    return processor(name).apply_chat_template(
        copy.deepcopy(chat),
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        add_generation_prompt=not continued,
        continue_final_message=continued,
        processor_kwargs=processor_arguments,
        **template_arguments or {},
    )


def prompt_ids(name, chat, **arguments):
    return inputs(name, chat, **arguments)["input_ids"][0].tolist()


def widened(prepared):
    """Llama 4's processor gives bfloat16 pixels, which a float32 model refuses."""
    return {
        key: value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value
        for key, value in prepared.items()
    }


def completion(name, prepared, max_new_tokens, **settings):
    prepared = widened(prepared)
    listed = model(name).generation_config.eos_token_id
    stops = [*(listed if isinstance(listed, list) else [listed]), processor(name).tokenizer.eos_token_id]
    config, start = model(name).config, prepared["input_ids"].shape[1]
    settings = {"do_sample": False, "use_cache": True, "eos_token_id": stops} | settings
    if config.model_type == "blip":  # it names its own stop token, drops the prompt's last, and overwrites its first
        del settings["eos_token_id"]
        prepared, start = prepared | {"input_ids": prepared["input_ids"].clone()}, start - 1
    ids = model(name).generate(**prepared, max_new_tokens=max_new_tokens, **settings)
    if config.is_encoder_decoder and config.model_type != "vision-encoder-decoder":  # whose prompt starts the decoder
        start = 1
    return ids[0, start:].tolist()


def logprobs(name, prepared, tokens):
    """Of each token after the prompt, from one plain forward pass."""
    more = {"input_ids": torch.tensor([tokens]), "attention_mask": torch.ones(1, len(tokens), dtype=torch.long)}
    more |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(more["input_ids"]))
    whole = {key: torch.cat([value, more[key]], 1) if key in more else value for key, value in prepared.items()}
    with torch.inference_mode():
        logits = model(name)(**widened(whole)).logits[0, -len(tokens) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
