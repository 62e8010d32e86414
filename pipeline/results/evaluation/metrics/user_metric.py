"""A user's metric, which asks for what it needs by the names of its parameters."""

import inspect
from functools import partial
from typing import Any

from pipeline.results.evaluation.metrics.case import Case
from stages.chat.cells import UserRow
from stages.core.errors import UsageError
from stages.core.user_code import UserCode

_RULE = "a metric takes `response`, and `row` or `references`"


class UserMetric:
    def __init__(self, name: str, has_references: bool) -> None:
        """Imports it and checks its parameters. A class is built only by `build`, since it may load a model."""
        self.code = UserCode.find(name, "evaluation.metrics")
        self._function: Any = None
        found = self.code.load()
        try:
            self._signature = inspect.signature(partial(found.__call__, None) if isinstance(found, type) else found)
        except ValueError:
            raise UsageError(f"evaluation.metrics: {name} does not name its parameters, and {_RULE}") from None
        if changes := _changes(self._signature):
            raise UsageError(f"evaluation.metrics: in {name}, {' and '.join(changes)}; {_RULE}")
        if "references" in self._signature.parameters and not has_references:
            raise UsageError(f"evaluation.metrics: {name} takes `references`, so it needs evaluation.reference")
        self.takes_row = "row" in self._signature.parameters

    def __call__(self, case: Case) -> Any:
        given = {"response": case.reply, "row": UserRow(case.row or {}), "references": list(case.references)}
        call = self._signature.bind_partial()
        call.arguments.update({name: given[name] for name in self._signature.parameters})
        return self._function(*call.args, **call.kwargs)

    def build(self) -> "UserMetric":
        self._function = self.code.build()
        return self


def _changes(signature: inspect.Signature) -> list[str]:
    """What would make the names right, taking the parameters in their usual order."""
    names, changes = signature.parameters, []
    missing = ["`response`"] * ("response" not in names)
    missing += ["`row` (its columns) or `references` (its right answers)"] * names.keys().isdisjoint(
        ("row", "references")
    )
    for name, parameter in names.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            changes.append(f"remove `{parameter}`")
        elif name not in ("response", "row", "references"):
            changes.append(f"rename `{name}` to {missing.pop(0)}" if missing else f"remove `{name}`")
    return changes
