"""The user's own files that a submitted job needs."""

import base64
import os
import shutil
from pathlib import Path
from typing import Any

from pipeline.config.model import Config
from stages.chat.prompt import PromptOptions
from stages.core.conversation import Text
from stages.core.errors import UsageError
from stages.core.record import Media
from stages.core.user_code import UserCode


def ship(config: Config, settings: dict[str, Any], folder: Path) -> None:
    """Copies the files into the job's folder, and changes `settings` to name them there."""
    if config.input.transform:
        settings["input"]["transform"] = _shipped(config.input.transform, "input.transform", folder)
    _resolve_examples(config.prompt, settings.get("prompt"))
    for step, own in zip(config.steps, settings.get("steps", ()), strict=True):
        own |= {"function": _shipped(step.function, "function", folder)} if step.function else {}
        _resolve_examples(step.prompt, own.get("prompt"))
    evaluation, steps = config.evaluation, [step.name for step in config.steps]
    users = [name for name in evaluation.metrics if evaluation.is_users(name, steps)]
    if moved := {name: _shipped(name, "evaluation.metrics", folder) for name in users}:
        settings["evaluation"]["metrics"] = [moved.get(name, name) for name in evaluation.metrics]
        settings["evaluation"]["thresholds"] = {moved.get(name, name): at for name, at in evaluation.thresholds.items()}


def _shipped(spec: str, key: str, folder: Path) -> str:
    """A module goes along only if it lies in the current folder. Any other must be installed on the cluster."""
    top = spec.replace(":", ".").partition(".")[0]
    if spec.rpartition(":")[0].endswith(".py"):
        code = UserCode.find(spec, key)
        inside = Path(code.path).is_relative_to(Path.cwd())
        name = os.path.relpath(code.path) if inside else f"code-{code.digests['code'][:8]}/{Path(code.path).name}"
        _check_name(name.split(os.sep)[0].removesuffix(".py"), key)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(code.source)
        return f"{name}:{code.name}"
    if Path(top).is_dir() and not (folder / top).exists():
        shutil.copytree(top, folder / top, ignore=_not_python)
    elif Path(f"{top}.py").is_file():
        _check_name(top, key)
        shutil.copy(f"{top}.py", folder)
    return spec


def _check_name(name: str, key: str) -> None:
    if name in ("pipeline", "stages"):
        raise UsageError(f"{key}: {name} is the name of one of panscan's own packages; rename yours to submit it")


def _not_python(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not name.endswith(".py") and not os.path.isdir(os.path.join(folder, name))]


def _resolve_examples(prompt: PromptOptions | None, settings: Any) -> None:
    """A relative path would start from the job's folder there, so each becomes an absolute one."""
    if not prompt or not prompt.examples:
        return
    messages, pictures = prompt.example_turns(os.getcwd())
    cells = map(_cell, pictures)
    settings["examples"] = [
        {
            "role": message.role,
            "content": [{"text": p.text} if isinstance(p, Text) else {"image": next(cells)} for p in message.parts],
        }
        | ({"reasoning": message.reasoning} if message.reasoning else {})
        for message in messages
    ]


def _cell(picture: Media) -> dict[str, Any]:
    data = f"data:image/*;base64,{base64.b64encode(picture.data or b'').decode()}"
    return {"path": picture.address or data, "page": picture.page}
