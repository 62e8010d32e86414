"""Checkpoints of several families: transformers' real classes, with small random weights and a small tokenizer."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-docling-258M"

CORPUS = (
    "the a of and here is are some original image crops to help you see better what this that red green blue cat "
    "dog photo describe compare count table page user model assistant system first second left right"
)
WORDS = CORPUS.split()
TEXT = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 2048}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}

# Like Gemma 3's: it writes the BOS, trims each text part, folds the system turn in, and insists on alternation.
GEMMA_TEMPLATE = """
{{- bos_token -}}
{%- set opening = messages[0].content[0].text ~ '\n\n' if messages[0].role == 'system' else '' -%}
{%- for turn in messages if turn.role != 'system' -%}
  {%- if (turn.role == 'user') != loop.index is odd %}{{ raise_exception('roles must alternate') }}{% endif -%}
  {{- '<start_of_turn>' ~ ('user' if turn.role == 'user' else 'model') ~ '\n' ~ (opening if loop.first else '') -}}
  {%- for part in turn.content -%}
    {{- '<start_of_image>' if part.type == 'image' else part.text | trim -}}
  {%- endfor -%}
  {{- '<end_of_turn>\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' -}}
"""


def tokenizer(specials, adds_bos, **named):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([CORPUS, "<<a>> <b> . ,\n\n"] * 4, trainer)
    if adds_bos:
        bos = named["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def save(folder, model_class, config, processor, stop_tokens, **generation):
    torch.manual_seed(0)
    model = model_class(config)
    with torch.no_grad():  # the usual small weights give one token for ever, and Gemma's projector starts at zero
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                fan_in = weight.shape[0] if "projection_weight" in name else weight[0].numel()
                weight.normal_(0, 1.5 * fan_in**-0.5)
    ids = processor.tokenizer.convert_tokens_to_ids(stop_tokens)
    model.generation_config = tf.GenerationConfig(
        eos_token_id=ids, pad_token_id=processor.tokenizer.pad_token_id, **generation
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def gemma3(folder):
    images = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    specials = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *images.values()]
    words = tokenizer(
        specials, adds_bos=True, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>", extra_special_tokens=images
    )
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    config = tf.Gemma3Config(
        # The window is shorter than one image, let alone a prompt.
        text_config=TEXT | {"vocab_size": len(words), "head_dim": 16, "sliding_window": 12, "layer_types": layers},
        vision_config=VISION | {"image_size": 64, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
        tie_word_embeddings=False,
    )
    pixels = tf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    processor = tf.Gemma3Processor(pixels, words, chat_template=GEMMA_TEMPLATE.strip(), image_seq_length=16)
    return save(folder, tf.Gemma3ForConditionalGeneration, config, processor, ["<end_of_turn>"])


BUILDERS = {"gemma3": gemma3}
