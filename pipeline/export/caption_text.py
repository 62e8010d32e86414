"""A row's caption, from the reply or a template, and a count of those that a trainer may not want."""

import json
from collections import Counter
from typing import Any

import jinja2

from pipeline.errors import IncompleteError
from pipeline.store.manifest import Manifest
from pipeline.store.whole import replies_in
from stages.chat.expressions import Sandbox, fields_in
from stages.core.errors import UsageError, first_line

COLUMNS = ["id", "input", "response", "finish_reason", "steps"]


class Captions:
    def __init__(self, template: str | None, manifest: Manifest) -> None:
        if manifest.steps and not template:
            raise UsageError(f"say which step is the caption, as in --template '{{{{ {manifest.steps[-1]} }}}}'")
        try:
            self._template = Sandbox().from_string(template) if template else None
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"--template is not valid Jinja: {error.message}") from None
        self._manifest = manifest
        self._counts = Counter[str]()
        self._examples: dict[str, str] = {}
        self._made = 0

    def __call__(self, row: dict[str, Any]) -> str | None:
        """None if the template fails on the row."""
        try:
            text = self._text(row)
        except Exception as error:  # a template can fail in any way on a row's values
            self._note("left out", f"{row['id']}: {first_line(error)}")
            return None
        self._made += 1
        is_empty = not text.strip() or not (self._manifest.steps or row["response"].strip())
        kinds = {"cut off": row["finish_reason"] != "stop", "empty": is_empty, "of several lines": "\n" in text.strip()}
        for kind in filter(kinds.get, kinds):
            self._note(kind, row["id"])
        return text

    def notes(self) -> list[str]:
        kinds = [kind for kind in self._counts if kind != "left out"]
        return [
            f"{self._counts[kind]:,} caption(s) are {kind}, such as that of {self._examples[kind]}." for kind in kinds
        ]

    def check(self, written: str) -> None:
        if left_out := self._counts["left out"]:
            cause = f"--template fails on {left_out:,} row(s), such as {self._examples['left out']}"
            raise IncompleteError(f"wrote {written}, but {cause}") if self._made else UsageError(cause)

    def _text(self, row: dict[str, Any]) -> str:
        if not self._template:
            return row["response"]
        values = json.loads(row["input"]) | {"id": row["id"]}
        if self._manifest.steps:
            values |= replies_in(row, self._manifest)
        else:
            is_json = self._manifest.config["generation"]["json_schema"] is not None
            reply = fields_in(row["response"]) if is_json else row["response"]
            values |= (reply if isinstance(reply, dict) else {}) | {"response": reply}
        values = {name: value for name, value in values.items() if value is not None}
        return self._template.render({"row": values} | values)

    def _note(self, kind: str, example: str) -> None:
        self._counts[kind] += 1
        self._examples.setdefault(kind, example)
