"""The config's prompt: Jinja over a row's columns, for rows that bring no chat."""

import re
import secrets
from dataclasses import dataclass
from typing import Any

import jinja2
from pydantic import JsonValue, field_validator, model_validator

from stages.chat.choices import lettered, options_in
from stages.chat.expressions import Sandbox
from stages.chat.image_placement import Item, Turn, UnplacedChat
from stages.chat.layouts import parse_chat
from stages.core.conversation import Message, Span
from stages.core.errors import RowError, first_line
from stages.core.options import Options
from stages.core.record import Media

# Sentinels that the template prints around a row's text and in place of its images. No row can guess them.
_SIGN = f"\ufdd0{secrets.randbits(64)}"
_SIGNS = re.compile(rf"{_SIGN}(\(|\)|#\d+#)")


class PromptOptions(Options):
    system: str | None = None
    user: str | None = "{{ question }}"
    assistant: str | None = None
    raw: str | None = None
    examples: tuple[dict[str, JsonValue], ...] = ()
    allow_control_tokens: bool = False

    @field_validator("system", "user", "assistant", "raw")
    @classmethod
    def _is_jinja(cls, source: str | None) -> str | None:
        try:
            _JINJA.from_string(source or "")
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"is not valid Jinja: {error.message}") from None
        return source

    @model_validator(mode="after")
    def _raw_stands_alone(self) -> "PromptOptions":
        others = ("system", "user", "assistant", "examples")
        clash = sorted(key for key in others if getattr(self, key) not in (None, type(self).model_fields[key].default))
        if self.raw is not None and clash:
            raise ValueError(f"raw is the whole prompt, so it cannot go with {' or '.join(clash)}")
        try:
            self.example_turns("/")
        except RowError as error:
            raise ValueError(f"examples: {error}") from None
        return self

    def example_turns(self, folder: str) -> tuple[list[Message], list[Media]]:
        """With their images, whose relative paths start from the folder."""
        messages, pictures = parse_chat(list(self.examples), folder).fill([]) if self.examples else ([], [])
        if any(message.role == "system" for message in messages):
            raise RowError("bad_chat", "a system turn goes in prompt.system")
        if any(picture.is_video for picture in pictures):
            raise RowError("unsupported_part", "they may hold images, but no clips")
        return messages, pictures

    def sources(self) -> list[tuple[str, str]]:
        """The role and the template of each turn."""
        if self.raw is not None:
            return [("user", self.raw)]
        turns = [("system", self.system), ("user", self.user or ""), ("assistant", self.assistant)]
        return [(role, source) for role, source in turns if source is not None]

    def columns(self) -> set[str]:
        """The columns that the templates name."""
        return {name for _, text in self.sources() for name in _JINJA.names_in(text)}


class Prompt:
    def __init__(self, options: PromptOptions) -> None:
        self._templates = [(role, _JINJA.from_string(source)) for role, source in options.sources()]

    def draft(self, columns: dict[str, Any], images: dict[str, list[Media]], only: str = "") -> UnplacedChat:
        """The turns, holding those images that the templates place by their column. `only` picks a role."""
        pictures: list[Media] = []
        values = {name: value for name, value in columns.items() if value is not None}
        for name, cell in images.items():
            values[name] = _Images(_Image(len(pictures) + offset) for offset in range(len(cell)))
            pictures += cell
        turns = []
        for role, template in (one for one in self._templates if only in ("", one[0])):
            try:
                text = template.render({"row": values} | values)
            except jinja2.UndefinedError as error:
                raise RowError("missing_column", f"the prompt needs a value that this row lacks: {error}") from None
            except Exception as error:  # a template can fail in any way on a row's values
                raise RowError("bad_prompt", f"the prompt fails on this row: {first_line(error)}") from None
            if (items := _items(text, pictures)) or role == "user":
                turns.append(Turn(role, items))
        return UnplacedChat(turns)


def _items(rendered: str, pictures: list[Media]) -> list[Item]:
    items: list[Item] = []
    depth = 0
    for index, piece in enumerate(_SIGNS.split(rendered)):
        if index % 2 == 0:
            items += [Span(piece, trusted=depth == 0)] if piece else []
        elif piece in "()":
            depth += 1 if piece == "(" else -1
        else:
            items.append(pictures[int(piece.strip("#"))])
    return items


@dataclass(frozen=True)
class _Image:
    index: int

    def __str__(self) -> str:
        return f"{_SIGN}#{self.index}#"


class _Images(list[_Image]):
    def __str__(self) -> str:
        return "".join(map(str, self))


def _fence(value: Any) -> str:
    if value is None:
        raise jinja2.UndefinedError("a value is null")
    return f"{_SIGN}({value}{_SIGN})"


_JINJA = Sandbox(finalize=_fence)
_JINJA.filters["lettered"] = lambda cell: "\n".join(lettered(options_in(cell)))
