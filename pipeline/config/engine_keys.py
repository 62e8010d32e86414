"""Refuses, by name, a key that the chosen engine does not support."""

from pydantic import BaseModel

from stages.engines.options import ModelOptions
from stages.engines.table import ENGINES

# Each key that not every engine honours, with those that do.
KEYS = {
    key: tuple(name for name, other in ENGINES.items() if key in other.keys)
    for entry in ENGINES.values()
    for key in entry.keys
}
_ASK_NOTHING = [
    ("generation.stop_on_repetition", False),
    ("resources.gpus_per_engine", 0),
    ("resources.speculation", False),
]


def check_engine_keys(config: BaseModel, model: ModelOptions) -> None:
    entry = ENGINES[model.engine]
    if refused := [key for key in KEYS if key not in entry.keys and _is_set(config, key)]:
        raise ValueError(f"model.engine is {model.engine}, which does not support {', '.join(refused)}")
    for key, example in entry.required.items():
        if not _is_set(config, key):
            raise ValueError(f"{key} is required for the {model.engine} engine, such as {example}")
    for name, instead in entry.reserved_args.items():
        if name in model.engine_args:
            raise ValueError(f"model.engine_args cannot hold {name}" + (f": use {instead}" if instead else ""))


def _is_set(section: BaseModel, key: str) -> bool:
    *path, name = key.split(".")
    for step in path:
        if (section := getattr(section, step)) is None:
            return False
    value, default = getattr(section, name), type(section).model_fields[name].get_default(call_default_factory=True)
    return value != default and (key, value) not in _ASK_NOTHING
