"""The sandboxed Jinja that prompts, filters and caption templates are written in."""

import json
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Fields(dict[str, Any]):
    """A structured reply. It prints as JSON, and a field comes before a method, as in `receipt.items`."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)


def fields_in(reply: str) -> Any:
    """A reply that was cut off is no JSON, and stays text."""
    try:
        return json.loads(reply, object_hook=Fields)
    except (ValueError, RecursionError):
        return reply


class _Missing(jinja2.StrictUndefined):
    """An absent or null value: false in a test, and an error when printed."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self, **options: Any) -> None:
        super().__init__(undefined=_Missing, **options)

    def getattr(self, obj: Any, attribute: str) -> Any:
        return obj[attribute] if isinstance(obj, Fields) and attribute in obj else super().getattr(obj, attribute)

    def names_in(self, template: str) -> set[str]:
        """The variables that it reads."""
        return jinja2.meta.find_undeclared_variables(self.parse(template))
