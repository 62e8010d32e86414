"""The tokens with which the model would give each of a row's options as its reply."""

import json
from typing import Any

from stages.chat.choices import lettered, options_of
from stages.core.conversation import Message, Text
from stages.core.errors import RowError
from stages.core.record import Record
from stages.core.request import Candidate
from stages.engines.transformers.preprocess.template import ChatTemplate


class Candidates:
    name = "render"

    def __init__(self, template: ChatTemplate, tokenizer: Any, columns: tuple[str, ...]) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._columns = columns
        self._controls = tuple(token.content for token in tokenizer.added_tokens_decoder.values())

    def __call__(self, record: Record) -> None:
        try:
            options = [option.strip() for option in options_of(json.loads(record.input), self._columns)]
        except ValueError as error:
            raise RowError("bad_options", f"generation.rank: {error}") from None
        if not options or not all(options):
            raise RowError("bad_options", "generation.rank: the row has no options, or an empty one")
        prompt = self._encode(record.prompt)
        for reply, option in zip(lettered(options), options, strict=True):
            text = self._continuation(record, Text.of(option))
            whole = self._encode(record.prompt + text)  # alone, a text may be given a leading space
            ids = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._encode(text)
            record.candidates.append(Candidate(reply, ids))

    def _continuation(self, record: Record, option: Text) -> str:
        """With the white space that the template puts before a reply."""
        if not record.raw and not record.reply_start:
            answered = self._template.chat([*record.messages, Message("assistant", (option,))])
            rest, thinking = answered.removeprefix(record.prompt), self._template.thinking
            if answered.startswith(record.prompt) and not (thinking and thinking.closing in rest):
                return rest
        joined = record.prompt[-1:].isspace() or record.prompt.endswith(self._controls)
        return ("" if joined else " ") + self._template.text(option)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
