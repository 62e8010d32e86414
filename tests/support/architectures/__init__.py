"""A small checkpoint with random weights for each architecture that `AutoModelForImageTextToText` loads.

The model and processor classes are transformers' own. The tokenizer and the chat template are made here.
"""

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.support.architectures import builder, recipes_a_to_l, recipes_m_to_z
from tests.support.architectures.recipe import Recipe

NAMES = list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
RECIPES = recipes_a_to_l.RECIPES | recipes_m_to_z.RECIPES
NOT_BUILT = recipes_a_to_l.NOT_BUILT | recipes_m_to_z.NOT_BUILT


class NotBuilt(Exception):
    """Its message is the reason."""


def build(model_type, folder):
    """Saves the checkpoint, and returns its name."""
    if model_type in NOT_BUILT:
        raise NotBuilt(NOT_BUILT[model_type])
    if model_type not in RECIPES:
        raise NotBuilt("it has no recipe")
    return builder.save(model_type, RECIPES[model_type], folder)


def limits(model_type):
    """The numbers of images, from 0 to 3, that transformers' own code takes in one row."""
    return RECIPES.get(model_type, Recipe()).image_counts
