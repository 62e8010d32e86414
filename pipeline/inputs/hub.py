"""The files of one config and split of a dataset, as `datasets` finds them. Our own readers then stream them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.inputs.options import InputOptions
from stages.core.errors import UsageError, first_line
from stages.io.address import is_file, locate, redact, redact_address, resolve, scheme_of

_ON_THE_HUB = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/[\w.-]+)(?:@([^/]+))?/?")
_REPOSITORY = re.compile(r"hf://datasets/[^/]+/[^/]+")


def may_be_on_the_hub(path: str) -> bool:
    return bool(_ON_THE_HUB.fullmatch(path)) and not os.path.exists(path)


def repository_of(address: str) -> str:
    """Of a file on the hub, without its revision."""
    return match[0] if (match := re.match(r"hf://(datasets/|spaces/|buckets/)?[^/@]+/[^/@]+", address)) else address


def absolute_paths(options: InputOptions) -> list[str]:
    """Each means the same from any folder."""
    by_name = options.split or options.config
    return [
        f"hf://datasets/{path.removeprefix('hf://datasets/')}" if by_name and may_be_on_the_hub(path) else resolve(path)
        for path in options.paths
    ]


def files_of_split(path: str, options: InputOptions) -> tuple[str, list[str]]:
    """The dataset's folder, and the files' or folders' addresses."""
    root = name = resolve(path).rstrip("/")
    revision = None
    if may_be_on_the_hub(path) and (match := _ON_THE_HUB.fullmatch(path)):
        name, revision = match.groups()
    else:
        store, inner = locate(root)
        if is_file(store, f"{inner}/dataset_dict.json"):
            folders = (one["name"].rpartition("/")[2] for one in store.ls(inner, detail=True) if one["type"] != "file")
            split = f"{root}/{_chosen(sorted(folders), path, options)}"
            return split, [split]
    try:
        import datasets
    except ImportError:
        raise UsageError("input.split and input.config need panscan's `hub` extra") from None
    try:
        with _asking_the_hub_alone(datasets.config):
            splits = datasets.load_dataset_builder(name, options.config, revision=revision).config.data_files
    except Exception as error:  # the hub's client and `datasets` have many kinds
        hint = "name one in input.config" if "onfig" in str(error) else "check the name, and HF_TOKEN if it is private"
        cause = " ".join(redact(str(error)).split("\n")[:2])[:600] or first_line(error)
        raise UsageError(f"input.path: cannot open the dataset {redact_address(path)}: {hint} ({cause})") from None
    addresses = list(map(resolve, splits[_chosen(list(map(str, splits)), path, options)]))
    if name != root and (outside := next((one for one in addresses if scheme_of(one) != "hf"), None)):
        raise UsageError(f"input.path: the card of {path} names {redact_address(outside)}, which is not on the hub")
    return (repository[0] if (repository := _REPOSITORY.match(addresses[0])) else root), addresses


@contextmanager
def _asking_the_hub_alone(settings: Any) -> Iterator[None]:
    """`datasets` would also call a download counter, and the service behind the hub's viewer."""
    before = settings.HF_UPDATE_DOWNLOAD_COUNTS, settings.USE_PARQUET_EXPORT
    settings.HF_UPDATE_DOWNLOAD_COUNTS = settings.USE_PARQUET_EXPORT = False
    try:
        yield
    finally:
        settings.HF_UPDATE_DOWNLOAD_COUNTS, settings.USE_PARQUET_EXPORT = before


def _chosen(splits: list[str], path: str, options: InputOptions) -> str:
    if options.split not in splits and (options.split or len(splits) > 1):
        raise UsageError(f"set input.split to one of the splits of {redact_address(path)}: {', '.join(splits)}")
    return options.split or splits[0]
