"""`panscan schema`."""

import json
from typing import Any

from pipeline.config.model import Config
from pipeline.config.steps import MERGED
from pipeline.terminal import put


def schema() -> None:
    """Print the config's JSON Schema, for an editor."""
    put(json.dumps(config_schema(), indent=1))


def config_schema() -> dict[str, Any]:
    """Nothing is required, since the command line can give any key, and a step takes the top level's."""
    whole = Config.model_json_schema()
    sections = whole["$defs"]
    for section in (whole, *(section for name, section in sections.items() if name != "StepOptions")):
        section.pop("required", None)
    for section in (whole, *sections.values()):
        section.pop("description", None)
        for key in section["properties"].values() if "properties" in section else ():
            key.pop("title", None)
            if "$ref" in key:
                key.pop("default", None)
    of_a_step = sections["StepOptions"]["properties"]
    of_a_step |= {name: whole["properties"][name] for name in MERGED}
    of_a_step["model"] = {"anyOf": [{"type": "string"}, of_a_step["model"]]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | whole | {"title": "panscan job"}
