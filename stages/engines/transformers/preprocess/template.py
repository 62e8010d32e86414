"""The checkpoint's chat template."""

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from stages.core.conversation import ImagePart, Message, Text, VideoPart, count_images, wrapped_tool
from stages.core.errors import RowError, UsageError, first_line
from stages.core.thinking import Thinking
from stages.engines.transformers import internals
from stages.engines.transformers.preprocess.control_tokens import ControlTokenEscaper, control_tokens, unescaped
from stages.engines.transformers.preprocess.markers import find_markers, reasoning_keys
from stages.engines.transformers.preprocess.placement import image_marker, places_images

_PROBE = "Zebra"


class ChatTemplate:
    def __init__(self, processor: Any, arguments: dict[str, Any], allow_control_tokens: bool) -> None:
        self._processor = processor
        self._source = processor.chat_template or processor.tokenizer.chat_template
        if isinstance(self._source, dict):
            self._source = self._source.get("default")
        self._arguments = _checked(arguments, self._source, processor.tokenizer)
        self.marker = image_marker(processor)
        markers = find_markers(processor.tokenizer, self._source or "")
        self._reasoning_keys = reasoning_keys(self._source or "")
        self._escape = None if allow_control_tokens else ControlTokenEscaper(processor, self.marker, markers or ())
        self._images_first = places_images(processor)
        self.shows_images = True
        self.video_marker: str | None = None  # if the model takes clips
        self._as_strings: set[str] = set()  # the roles whose content the template takes only as one text
        self._find_forms()
        self._wraps_tools = False
        bare = {"name": _PROBE, "description": "x", "parameters": {"type": "object", "properties": {}}}
        self._wraps_tools = _PROBE not in self._tried(Message("user", (Text.of("x"),)), tools=[bare])
        self.marker = self._wrapped(self.marker)
        token = getattr(processor, "video_token", None) if hasattr(processor, "video_processor") else None
        shown = token and str(token) in self._tried(Message("user", (VideoPart(), Text.of("x"))))
        self.video_marker = str(token) if shown else None
        self.thinking = self._thinking(*markers) if markers else None

    def chat(self, messages: list[Message], tools: Sequence[dict[str, Any]] = ()) -> str:
        if not self._source:
            raise UsageError("this checkpoint has no chat template: give the whole prompt as prompt.raw")
        turns = list(map(self._turn, messages))
        clips = sum(isinstance(part, VideoPart) for message in messages for part in message.parts)
        continued = messages[-1].role == "assistant"
        if continued and not messages[-1].text.strip():  # an empty turn asks for a fresh reply
            turns, continued = turns[:-1], False
        offered = [self._escaped(wrapped_tool(tool) if self._wraps_tools else tool) for tool in tools]
        try:
            prompt = self._processor.apply_chat_template(
                turns,
                # SmolVLM's processor has another template for clips, which it takes if it is given none.
                chat_template=None if clips and self._processor.chat_template else self._source,
                add_generation_prompt=not continued,
                continue_final_message=continued,
                **self._arguments | ({"tools": offered} if offered else {}),
            )
        except Exception as error:  # a template is a program of the checkpoint's
            raise RowError("template_refused", f"the chat template refuses this chat: {first_line(error)}") from None
        if clips and self.video_marker and prompt.count(self.video_marker) != clips:
            raise RowError("video_count", "the chat template dropped a clip")
        if self._images_first and self.marker not in prompt:  # such a model's template has no need to mention them
            return self.marker * count_images(messages) + prompt
        return prompt

    def text(self, part: Text) -> str:
        return self._escape(part) if self._escape else part.text

    def plain(self, prompt: str) -> str:
        return unescaped(prompt)

    def _turn(self, message: Message) -> dict[str, Any]:
        """A fresh dictionary with no null keys, since templates test for a key. Some drop content that is no list."""
        parts = [
            {"type": "text", "text": self.text(part)} if isinstance(part, Text) else {"type": part.kind}
            for part in message.parts
        ]
        as_string = message.role in self._as_strings and all("text" in part for part in parts)
        turn = {"role": message.role, "content": "".join(part["text"] for part in parts) if as_string else parts}
        keys = self._reasoning_keys if message.reasoning else []
        return turn | {key: self.text(Text.of(message.reasoning)) for key in keys}

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return self.text(Text.of(value)) if isinstance(value, str) else value

    def _tried(self, *messages: Message, tools: Sequence[dict[str, Any]] = ()) -> str:
        try:
            return self.chat(list(messages), tools)
        except (RowError, UsageError):
            return ""

    def _find_forms(self) -> None:
        """A list of parts stays, unless the template refuses it, drops it or prints it as Python does."""
        other = Message("user", (Text.of("x"),))
        for role, before, after in (("user", [], []), ("system", [], [other]), ("assistant", [other], [other])):
            chat = [*before, Message(role, (Text.of(_PROBE),)), *after]
            if not _shows_probe(self._tried(*chat)):
                self._as_strings.add(role)
                if not _shows_probe(self._tried(*chat)):
                    self._as_strings.remove(role)

    def _thinking(self, opening: str, closing: str) -> Thinking:
        """With the white space that the template writes around the closing marker, if it writes one."""
        answered = self._tried(Message("user", (Text.of("x"),)), Message("assistant", (Text.of(_PROBE),), "y"))
        match = re.search(rf"(\s?){re.escape(closing)}(\s*){_PROBE}", answered)
        before, gap = match.groups() if match else ("", "")
        encode = partial(self._processor.tokenizer.encode, add_special_tokens=False)
        return Thinking(opening, closing, encode(opening), encode(before + closing), encode(gap))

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


def _shows_probe(prompt: str) -> bool:
    return _PROBE in prompt and repr(_PROBE) not in prompt


def _checked(arguments: dict[str, Any], source: str | None, tokenizer: Any) -> dict[str, Any]:
    """A template ignores a variable that it does not use."""
    if arguments:
        ours = {"messages", "add_generation_prompt", "raise_exception", "strftime_now", *tokenizer.special_tokens_map}
        known = internals.template_variables(source) - ours
        if unknown := sorted(arguments.keys() - known):
            takes = ", ".join(sorted(known)) or "none"
            raise UsageError(f"model.chat_template_kwargs: the template does not use {unknown[0]}; it takes: {takes}")
    return arguments
