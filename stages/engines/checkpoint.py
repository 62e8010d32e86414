"""Finds the model once, on the driver, so that every actor loads the same files."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from stages.core.errors import UsageError, first_line
from stages.core.user_code import UserCode
from stages.engines.digest import digest_of, stamps_of
from stages.engines.options import ModelOptions
from stages.engines.table import ENGINES, FUNCTION

_ADAPTER_CONFIG, _OF_ADAPTER = "adapter_config.json", "adapter/"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub name, an absolute folder, or a server's name for its model
    commit: str | None = None
    files: dict[str, str] | None = field(default=None, compare=False)  # a folder's and an adapter's, with digests
    stamps: dict[str, str] = field(default_factory=dict, compare=False)  # of those that lie on disk
    adapter: "Checkpoint | None" = None
    trusted: bool = False  # its own code may run
    code: UserCode | None = None  # in place of a model

    def path_of(self, file: str) -> Path:
        if self.adapter and file.startswith(_OF_ADAPTER):
            return Path(self.adapter.name, file.removeprefix(_OF_ADAPTER))
        return Path(self.name, file)

    def hashed(self, earlier: "Checkpoint | None" = None) -> "Checkpoint":
        """With its files' digests. A file is read whole, unless its size and times are as they were `earlier`."""
        known = (
            {(file, earlier.stamps.get(file)): one for file, one in (earlier.files or {}).items()} if earlier else {}
        )

        def digest(file: str, stamp: str) -> tuple[str, str]:
            return file, known.get((file, stamp)) or digest_of(self.path_of(file), stamp)

        with ThreadPoolExecutor(8) as threads:
            found = dict(threads.map(digest, self.stamps, self.stamps.values()))
        return replace(self, files=found | (self.files or {})) if found else self


def find_checkpoint(model: ModelOptions, earlier: Checkpoint | None = None) -> Checkpoint:
    """The hub commit of an `earlier` run stays pinned, so a model that was updated there does not mix in."""
    if model.engine == FUNCTION:
        (code := UserCode.find(model.name, "function")).load()
        return Checkpoint(model.name, files=code.digests, code=code)
    if not ENGINES[model.engine].loads_weights:
        return Checkpoint(model.name)
    name, adapter = model.name, None
    had_adapter = earlier and any(file.startswith(_OF_ADAPTER) for file in earlier.files or ())
    if model.adapter:
        adapter, _ = _find(model.adapter, None, "model.adapter", (_ADAPTER_CONFIG,))
    if earlier and earlier.commit and not model.folder and (adapter or not had_adapter):
        found = Checkpoint(name, earlier.commit)
    else:
        found, config = _find(name, model.revision, "model.name", ("config.json", _ADAPTER_CONFIG))
        if config.name == _ADAPTER_CONFIG:
            if adapter or "model.adapter" not in ENGINES[model.engine].keys:
                raise UsageError(f"model.name: {name} is an adapter: use the transformers engine and no model.adapter")
            adapter, (name, revision) = found, _base_of(config)
            pinned = earlier and earlier.commit
            found, _ = _find(name, pinned or revision, f"the base model of {adapter.name}", ("config.json",))
    stamps = {} if found.commit else stamps_of(found.name, model.trust_remote_code)
    if adapter and not adapter.commit:
        stamps |= {_OF_ADAPTER + file: stamp for file, stamp in stamps_of(adapter.name).items()}
    files = {f"{_OF_ADAPTER}commit": adapter.commit} if adapter and adapter.commit else None
    return replace(found, files=files, stamps=stamps, adapter=adapter, trusted=model.trust_remote_code)


def _base_of(config: Path) -> tuple[str, str | None]:
    try:
        settings = json.loads(config.read_bytes())
        return os.fspath(settings["base_model_name_or_path"]), settings.get("revision")
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{config} names no base model: give that as model.name, and this as model.adapter") from None


def _find(name: str, revision: str | None, key: str, configs: tuple[str, ...]) -> tuple[Checkpoint, Path]:
    """With the first of these config files that it has."""
    if os.path.isdir(folder := os.path.abspath(os.path.expanduser(name))):
        if not (config := next((path for file in configs if (path := Path(folder, file)).is_file()), None)):
            kind = "a LoRA" if configs[0] == _ADAPTER_CONFIG else "a transformers checkpoint"
            raise UsageError(f"{key}: {folder} has no {configs[0]}, so it is not {kind}")
        return Checkpoint(folder), config

    from huggingface_hub import errors, hf_hub_download

    try:
        config = Path(hf_hub_download(name, configs[0], revision=revision))
    except errors.GatedRepoError:
        raise UsageError(f"{key}: {name} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"model.revision: {name} has no revision {revision}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f"{key}: {name} is neither a folder nor a model on the hub: check the name, "
            "and set HF_TOKEN if it is private"
        ) from None
    except (errors.EntryNotFoundError, OSError) as error:
        if isinstance(error, errors.RemoteEntryNotFoundError) and configs[1:]:
            return _find(name, revision, key, configs[1:])
        raise UsageError(
            f"{key}: {name} is not a folder, and the hub did not give it: check the name, HF_TOKEN "
            f"and the connection ({first_line(error.__cause__ or error)})"
        ) from None
    return Checkpoint(name, config.parent.name), config  # the cache keeps it as snapshots/<commit>/config.json
