"""The checkpoint's chat template."""

import os
import re
from typing import Any

from stages.conversation import ImagePart, Message, Text
from stages.errors import RowError, UsageError, first_line


class ChatTemplate:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._source = processor.chat_template or processor.tokenizer.chat_template
        self.marker = self._find_marker()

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
            return self._processor.apply_chat_template(
                turns, chat_template=self._source, add_generation_prompt=not continued, continue_final_message=continued
            )
        except Exception as error:  # a template is a program of the checkpoint's
            raise RowError("template_refused", f"the chat template refuses this chat: {first_line(error)}") from None

    def text(self, part: Text) -> str:
        return part.text

    def _find_marker(self) -> str:
        """The image token, with any control tokens that the template wraps it in, as Qwen's does."""
        token = getattr(self._processor, "image_token", None)
        if token is None:
            raise UsageError(f"{type(self._processor).__name__} has no image token, so images cannot be put in a chat")
        token = str(token)
        try:
            one, two = (self.chat([Message("user", (*[ImagePart()] * n, Text.of("x")))]) for n in (1, 2))
        except (RowError, UsageError):
            return token
        start = len(os.path.commonprefix([one, two]))
        added = two[start : start + len(two) - len(one)]
        controls = [t.content for t in self._processor.tokenizer.added_tokens_decoder.values() if t.special]
        wrapper = (
            "|".join(re.escape(control) for control in controls if control in added and control != token) or "(?!)"
        )
        match = re.search(f"(?:{wrapper})*{re.escape(token)}(?:{wrapper})*", added)
        return match[0] if match else token
