"""An output's files at one moment, while a job may write. It takes no lock, and needs no right to write."""

import time
from collections.abc import Iterable
from typing import Any

from pipeline.errors import IncompleteError
from pipeline.store import migrate
from pipeline.store.commit import INTENT, Intent, staged
from pipeline.store.files import EMPTY, FOLDERS, MANIFEST, STAGING, Output, Part, Status, run_of
from pipeline.store.manifest import PLAIN, Manifest, prefix_of
from pipeline.store.ownership import check_copies
from pipeline.store.parts import StepFolder
from pipeline.store.schema import SCHEMAS

_TRIES = 20


class Snapshot:
    """The folder as it will be once any commit is complete."""

    def __init__(self, output: Output, steps: Iterable[str] | None = None) -> None:
        """Of these steps, or else of those that its `run.json` names."""
        self.output = output
        for attempt in range(_TRIES):
            # Every commit changes `run.json`. If that stays the same, a listing can lack only the newest parts.
            self._version = _version_of(output)
            self._intent = Intent.parse(self._version[0], output)
            self.manifest = self._manifest("")
            names = list(steps or (self.manifest and self.manifest.steps) or [PLAIN])
            # Later steps first: a row's earlier replies are written before those that were made from them.
            folders = {name: self._folder(prefix_of(name)) for name in reversed(names)}
            if self._version == _version_of(output):
                break
            time.sleep(0.02 * attempt)
        else:
            raise IncompleteError(f"{output} changes faster than it can be listed; try again when its job has ended")
        self.steps = migrate.as_current(output, {name: folders[name] for name in names}, self.manifest)
        self.manifest = self.steps[PLAIN].manifest if PLAIN in self.steps else self.manifest

    def has_changed(self) -> bool:
        return self._version != _version_of(self.output)

    def may_have_moved(self) -> bool:
        return self._version[0] is not None or self.has_changed()

    def read(self, name: str) -> bytes | None:
        waiting = self.output.read(staged(name)) if name in self._intent.replaced else None
        return None if name in self._intent.removed else waiting or self.output.read(name)

    def _manifest(self, prefix: str) -> Manifest | None:
        return Manifest.parse(self.read(name := prefix + MANIFEST), f"{self.output}/{name}")

    def _folder(self, prefix: str) -> StepFolder:
        waiting = self._listing(STAGING) if self._intent.added else {}  # first, since its files move to the others
        removed, parts, copies = set(self._intent.removed), dict[Status, list[Part]](), dict[Part, list[str]]()
        for status, folder in FOLDERS.items():
            found = {name: waiting[staged(name)] for name in self._intent.added if staged(name) in waiting}
            found = {name: part for name, part in found.items() if name.startswith(f"{prefix}{folder}/")}
            found |= {name: part for name, part in self._listing(prefix + folder).items() if name not in removed}
            if status not in ("result", "error"):  # where a user's own files are let be
                found = {name: part for name, part in found.items() if run_of(name) or name.endswith(f"/{EMPTY}")}
            copies |= {part: SCHEMAS[status].names for name, part in found.items() if not run_of(name)}
            by_age = sorted(found, key=lambda name: (run_of(name) or "", name))
            parts[status] = [found[name] for name in by_age if not name.endswith(f"/{EMPTY}")]
        check_copies(copies)
        placeholders = tuple(part.name for part in copies if part.name.endswith(f"/{EMPTY}"))
        return StepFolder(prefix, self._manifest(prefix), parts, placeholders)

    def _listing(self, folder: str) -> dict[str, Part]:
        found: dict[str, Any] = {
            f"{folder}/{name}": info
            for name, info in self.output.listing(folder).items()
            if name.endswith(".parquet") and not name.startswith(".")
        }
        # A listing describes a link itself, and `info` the file that it leads to.
        found = {name: self.output.info(name) if info.get("islink") else info for name, info in found.items()}
        return {name: Part(self.output, name, info["size"]) for name, info in found.items() if info}


def _version_of(output: Output) -> tuple[bytes | None, bytes | None]:
    return output.read(INTENT), output.read(MANIFEST)
