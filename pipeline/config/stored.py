"""A config as `run.json` holds it, and which changes to it would change a result."""

import json
import os
from typing import Any

from pipeline.config.model import Config
from pipeline.sources.hub import absolute_paths
from stages.io.address import redact_address, resolve

# A key that is not named here counts as one that shapes results, so a new one cannot be forgotten.
_HARMLESS = ("output.", "evaluation.", "fetch.", "resources.", "decode.max_pixels", "model.base_url", "model.api_key")


def resolved(config: Config) -> dict[str, Any]:
    """Every setting, with absolute paths and no secrets."""
    settings = config.model_dump(mode="json")
    paths = list(map(redact_address, absolute_paths(config.input)))
    settings["input"]["path"] = paths[0] if isinstance(config.input.path, str) else paths
    settings["input"]["image_root"] = config.input.image_root and redact_address(resolve(config.input.image_root))
    settings["output"]["path"] = redact_address(resolve(config.output.path))
    settings["model"]["name"] = config.model.folder or config.model.name
    if (adapter := config.model.adapter) and os.path.isdir(folder := os.path.expanduser(adapter)):
        settings["model"]["adapter"] = os.path.abspath(folder)
    settings["model"]["base_url"] = config.model.base_url and redact_address(config.model.base_url)
    for model in (step["model"] for step in settings["steps"] if isinstance(step["model"], dict)):
        model.update({"base_url": redact_address(model["base_url"])} if model.get("base_url") else {})
    return settings


def shaping(settings: dict[str, Any]) -> dict[str, Any]:
    """The values of the keys that shape a result."""
    sections = {name: section for name, section in settings.items() if isinstance(section, dict)}
    values = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    # The other keys of `input` show in the rows themselves, and so in their fingerprints.
    harmless = [key for key in values if key.startswith((*_HARMLESS, "input.")) and key != "input.reference_turn"]
    return {key: value for key, value in values.items() if key not in harmless}


def changed_keys(config: Config, stored: dict[str, Any]) -> dict[str, str]:
    """Each key that shapes a result and differs from the stored config's, with the difference in words."""
    # Validating fills in any key that was added since the folder was written.
    then, now = shaping(Config.model_validate(stored).model_dump(mode="json")), shaping(resolved(config))
    return {
        key: f"{key} was {json.dumps(then[key])} and is now {json.dumps(value)}"
        for key, value in now.items()
        if then[key] != value
    }
