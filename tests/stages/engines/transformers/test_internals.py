"""Each private name of transformers that we use is still there, and still has its effect."""

import pytest
import torch
import transformers as tf

from stages.engines.transformers import internals
from tests.support.models import families, oracle
from tests.support.models.chats import image, picture, turn

FAMILIES = ["gemma3", "idefics3", "llava", "qwen3-vl"]
CHAT = [turn("user", "see", image(picture(1)), "what")]


def test_a_templates_variables_are_found():
    wanted = {"messages", "add_generation_prompt", "enable_thinking"}
    assert internals.template_variables(families.QWEN_TEMPLATE) == wanted


def test_the_attention_that_is_read_is_the_language_models(checkpoint):
    model = tf.AutoModelForImageTextToText.from_pretrained(checkpoint("gemma3"))
    for text, vision in (("eager", "sdpa"), ("sdpa", "eager")):
        model.set_attn_implementation({"text_config": text, "vision_config": vision})
        assert internals.text_attention(model) == text


@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl"])
def test_positions_are_those_that_generate_gives_the_model(checkpoint, family):
    name, given = checkpoint(family), []
    model, inputs = oracle.model(name), dict(oracle.inputs(name, CHAT))
    with model.register_forward_pre_hook(lambda _, __, named: given.append(named["position_ids"]), with_kwargs=True):
        oracle.completion(name, inputs, 1)
    assert torch.equal(internals.position_ids(model, inputs.pop("input_ids"), inputs), given[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_processor_calls_the_image_step_that_stands_in_and_afterwards_its_own(checkpoint, family):
    processor, seen = tf.AutoProcessor.from_pretrained(checkpoint(family)), []
    call = {"text": processor.apply_chat_template(CHAT), "images": [[picture(1)]], "return_tensors": "pt"}
    untouched = processor(**call)

    def step(images, **arguments):
        seen.append(internals.process_images(processor, images, **arguments))
        return {"planted": torch.ones(1)}, seen[0][1]

    with internals.image_step_replaced(processor, step):
        replaced = processor(**call)
    assert ("planted" in replaced, "pixel_values" in replaced) == (True, False)
    assert torch.equal(replaced["input_ids"], untouched["input_ids"])
    assert torch.equal(processor(**call)["pixel_values"], untouched["pixel_values"])
    ((pixels, _),) = seen
    assert torch.equal(pixels["pixel_values"], untouched["pixel_values"])


@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl"])
def test_deleted_text_hides_a_special_token_and_leaves_no_trace(checkpoint, family):
    tokenizer = tf.AutoTokenizer.from_pretrained(checkpoint(family))
    special = tokenizer.eos_token
    spelled, hidden = tokenizer.encode(special, split_special_tokens=True), f"{special[0]}§{special[1:]}"
    assert tokenizer.encode(hidden) != spelled
    internals.delete_before_tokenizing(tokenizer, "§")
    assert tokenizer.encode(hidden) == spelled
    assert tokenizer.encode(special)[-1] == tokenizer.eos_token_id
