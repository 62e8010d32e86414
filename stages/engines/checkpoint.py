"""Finds the model once, on the driver, so that every actor loads the same files."""

from dataclasses import dataclass, field
from pathlib import Path

from stages.core.errors import UsageError, first_line
from stages.engines.digest import digests_of
from stages.engines.options import ModelOptions
from stages.engines.table import ENGINES


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub name, an absolute folder, or a server's name for its model
    commit: str | None = None
    files: dict[str, str] | None = field(default=None, compare=False)  # a folder's, each with its digest


def find_checkpoint(model: ModelOptions) -> Checkpoint:
    if not ENGINES[model.engine].loads_weights:
        return Checkpoint(model.name)
    if folder := model.folder:
        if not Path(folder, "config.json").is_file():
            raise UsageError(f"model.name: {folder} has no config.json, so it is not a transformers checkpoint")
        return Checkpoint(folder, files=digests_of(folder))

    from huggingface_hub import errors, hf_hub_download

    try:
        config = hf_hub_download(model.name, "config.json", revision=model.revision)
    except errors.GatedRepoError:
        raise UsageError(f"model.name: {model.name} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"model.revision: {model.name} has no revision {model.revision}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f"model.name: {model.name} is neither a folder nor a model on the hub: check the name, "
            "and set HF_TOKEN if it is private"
        ) from None
    except (errors.EntryNotFoundError, OSError) as error:
        raise UsageError(
            f"model.name: {model.name} is not a folder, and the hub did not give it: check the name, HF_TOKEN "
            f"and the connection ({first_line(error.__cause__ or error)})"
        ) from None
    return Checkpoint(model.name, Path(config).parent.name)  # the cache keeps it as snapshots/<commit>/config.json
