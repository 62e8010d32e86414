"""How a processor learns where in a prompt the images go."""

from typing import Any

import transformers
from PIL import Image

_OUR_MARKER = "<image>"


def image_marker(processor: Any) -> str:
    """What stands for an image in a prompt. Most processors repeat it, and some put other tokens in its place."""
    return _OUR_MARKER if places_images(processor) else _own_marker(processor)


def places_images(processor: Any) -> bool:
    """Whether the image has a fixed place, as in BLIP's or Fuyu's inputs, so that the text must not mark one."""
    if not (marker := _own_marker(processor)):
        return True
    unmarked = _token_ids(processor, "x")
    if processor.tokenizer.convert_tokens_to_ids(marker) not in unmarked:
        return False
    return _token_ids(processor, marker + "x") != unmarked  # PaliGemma takes both


def takes_rows_of_images(processor: Any, marker: str) -> bool:
    """Whether the images go in a list for each row, as a chat template hands them over. GOT-OCR2 wants one list."""
    return bool(_token_ids(processor, marker + "x"))


def _own_marker(processor: Any) -> str:
    return str(getattr(processor, "image_placeholder_token", None) or getattr(processor, "image_token", None) or "")


def _token_ids(processor: Any, text: str) -> list[int]:
    """Of the text with one image, or none if the processor refuses that."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its advice on this prompt would puzzle the user
    try:
        outputs = processor(text=text, images=[[Image.new("RGB", (96, 96))]], return_tensors="pt")
        return outputs["input_ids"][0].tolist()
    except Exception:  # each processor refuses in its own way
        return []
    finally:
        transformers.logging.set_verbosity(verbosity)
