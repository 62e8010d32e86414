"""The checkpoint's chat template."""

import os
import re
from typing import Any

from stages.core.conversation import ImagePart, Message, Text, count_images
from stages.core.errors import RowError, UsageError, first_line
from stages.engines.transformers import internals
from stages.engines.transformers.processing.control_tokens import ControlTokenEscaper, control_tokens, unescaped
from stages.engines.transformers.processing.placement import image_marker, places_images


class ChatTemplate:
    def __init__(self, processor: Any, arguments: dict[str, Any], allow_control_tokens: bool) -> None:
        self._processor = processor
        self._source = processor.chat_template or processor.tokenizer.chat_template
        if isinstance(self._source, dict):
            self._source = self._source.get("default")
        self._arguments = _checked(arguments, self._source, processor.tokenizer)
        self.marker = image_marker(processor)
        self._escape = None if allow_control_tokens else ControlTokenEscaper(processor, self.marker)
        self._images_first = places_images(processor)
        self.shows_images = True
        self.marker = self._wrapped(self.marker)

    def chat(self, messages: list[Message]) -> str:
        if not self._source:
            raise UsageError("this checkpoint has no chat template: give the whole prompt as prompt.raw")
        # Fresh dictionaries with no null keys: templates test for a key, and some drop content that is not a list.
        turns = [
            {
                "role": message.role,
                "content": [
                    {"type": "text", "text": self.text(part)} if isinstance(part, Text) else {"type": "image"}
                    for part in message.parts
                ],
            }
            for message in messages
        ]
        continued = messages[-1].role == "assistant"
        if continued and not messages[-1].text.strip():  # an empty turn asks for a fresh reply
            turns, continued = turns[:-1], False
        try:
            prompt = self._processor.apply_chat_template(
                turns,
                chat_template=self._source,
                add_generation_prompt=not continued,
                continue_final_message=continued,
                **self._arguments,
            )
        except Exception as error:  # a template is a program of the checkpoint's
            raise RowError("template_refused", f"the chat template refuses this chat: {first_line(error)}") from None
        if self._images_first and self.marker not in prompt:  # such a model's template has no need to mention them
            return self.marker * count_images(messages) + prompt
        return prompt

    def text(self, part: Text) -> str:
        return self._escape(part) if self._escape else part.text

    def plain(self, prompt: str) -> str:
        return unescaped(prompt)

    def _wrapped(self, token: str) -> str:
        """The image token, with any control tokens that the template wraps it in, as Qwen's does."""
        try:
            one, two = (self.chat([Message("user", (*[ImagePart()] * n, Text.of("x")))]) for n in (1, 2))
        except (RowError, UsageError):
            return token
        self.shows_images = token in one
        start = len(os.path.commonprefix([one, two]))
        added = two[start : start + len(two) - len(one)]
        controls = control_tokens(self._processor, token)
        wrapper = (
            "|".join(re.escape(control) for control in controls if control in added and control != token) or "(?!)"
        )
        match = re.search(f"(?:{wrapper})*{re.escape(token)}(?:{wrapper})*", added)
        return match[0] if match else token


def _checked(arguments: dict[str, Any], source: str | None, tokenizer: Any) -> dict[str, Any]:
    """A template ignores a variable that it does not use."""
    if arguments:
        ours = {"messages", "add_generation_prompt", "raise_exception", "strftime_now", *tokenizer.special_tokens_map}
        known = internals.template_variables(source) - ours
        if unknown := sorted(arguments.keys() - known):
            takes = ", ".join(sorted(known)) or "none"
            raise UsageError(f"model.chat_template_kwargs: the template does not use {unknown[0]}; it takes: {takes}")
    return arguments
