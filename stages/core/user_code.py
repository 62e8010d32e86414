"""A user's own function or class, named as `module:function` or `file.py:function`."""

import hashlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from stages.core.errors import RowError, UsageError, first_line
from stages.core.local_modules import Module, imported_by, provide

SPEC = r"^.+:[\w.]+$"


@dataclass(frozen=True)
class UserCode:
    """It holds a file's source, so an actor on any node runs the code that the driver read."""

    spec: str
    key: str  # of the config
    path: str  # empty for a module with no source file
    folder: str  # that it, and what it imports, may be found in
    source: bytes = field(repr=False)
    imports: tuple[Module, ...] = field(repr=False)  # the user's own modules that it needs, and itself if it is one

    @classmethod
    def find(cls, spec: str, key: str) -> "UserCode":
        place = spec.rpartition(":" if ":" in spec else ".")[0]
        try:
            if place.endswith(".py"):
                path = os.path.abspath(os.path.expanduser(place))
                folder, source = os.path.dirname(path), Path(path).read_bytes()
                return cls(spec, key, path, folder, source, imported_by(source, "", folder))
            _look_in(folder := os.getcwd())
            origin = found.origin if (found := find_spec(place)) and found.has_location else None
            source, imports = Path(origin).read_bytes() if origin else b"", f"import {place}".encode()
            return cls(spec, key, origin or "", folder, source, imported_by(imports, "", folder))
        except Exception as error:  # finding a module runs its package's code
            raise UsageError(f"{key}: cannot import {spec}: {first_line(error)}") from None

    @property
    def is_file(self) -> bool:
        return self.spec.rpartition(":")[0].endswith(".py")

    @property
    def name(self) -> str:
        return self.spec.rpartition(":")[2]

    @property
    def digests(self) -> dict[str, str]:
        """Of the code, and of each module that it imports."""
        imports = {f"{one.name}.py": one.source for one in self.imports if one.path != self.path}
        sources = {"code": self.name.encode() + b"\0" + self.source} | imports
        return {name: hashlib.sha256(source).hexdigest() for name, source in sources.items()}

    def load(self) -> Any:
        _look_in(self.folder)
        provide(self.imports)
        try:
            if self.is_file:
                found: Any = _module(self.path, self.source, self.imports)
                for name in self.name.split("."):
                    found = getattr(found, name)
            else:
                found = pkgutil.resolve_name(self.spec)
        except (Exception, SystemExit) as error:  # importing runs the user's code
            raise UsageError(f"{self.key}: cannot import {self.spec}: {self.explain(error)}") from None
        if not callable(found):
            raise UsageError(f"{self.key}: {self.spec} is neither a function nor a class")
        return found

    def build(self) -> Callable[..., Any]:
        """The function, or a new instance of the class."""
        if not isinstance(found := self.load(), type):
            return found
        try:
            return found()
        except (Exception, SystemExit) as error:
            raise UsageError(f"{self.key}: cannot build {self.spec}: {self.explain(error)}") from None

    @contextmanager
    def failing_the_row(self) -> Iterator[None]:
        try:
            yield
        except RowError:
            raise
        except (Exception, SystemExit) as error:
            raise RowError("user_code", f"{self.name} raised {self.explain(error)}") from None

    def explain(self, error: BaseException) -> str:
        """The error, with the last line of the user's file that it passed through."""
        text = f"{type(error).__name__}: {first_line(error)}"
        numbers = [n for frame, n in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == self.path]
        if not numbers:
            return text
        line = b"".join(self.source.splitlines()[numbers[-1] - 1 : numbers[-1]]).decode(errors="replace").strip()
        return f"{text}, at {os.path.basename(self.path)}:{numbers[-1]}: {line[:200]}"


def _look_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


@cache
def _module(path: str, source: bytes, _imports: tuple[Module, ...]) -> ModuleType:
    module = ModuleType(f"_panscan_{hashlib.sha256(path.encode() + source).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = path, module  # dataclasses look their module up
    exec(compile(source, path, "exec"), vars(module))
    return module
