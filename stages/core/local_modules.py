"""The user's own modules that a file imports: finding them, and importing them from the source that was found."""

import ast
import importlib.abc
import importlib.util
import os
import site
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

_OURS = ("panscan", "pipeline", "stages")


class Module(NamedTuple):
    name: str
    path: str
    source: bytes

    @property
    def root(self) -> Path:
        """The folder that it is imported from."""
        path = Path(self.path)
        return path.parents[self.name.count(".") + (path.stem == "__init__")]


def imported_by(source: bytes, package: str, folder: str) -> tuple[Module, ...]:
    """Directly or not, and inside functions too. A module is the user's own unless it is an installed one."""
    installed = tuple(os.path.join(one, "") for one in (*site.getsitepackages(), site.getusersitepackages()))
    standard = os.path.dirname(os.__file__)
    roots = [one for one in map(os.path.abspath, sys.path) if not f"{one}/".startswith((*installed, standard))]
    found: dict[str, Module] = {}
    waiting = [(source, package)]
    while waiting:
        for name in _names_in(*waiting.pop()):
            top = name.partition(".")[0]
            if name in found or top in (*_OURS, *sys.stdlib_module_names) or PathFinder.find_spec(top, installed):
                continue
            places = (Path(root, *name.split(".")) for root in (folder, *roots))
            files = (file for place in places for file in (place / "__init__.py", place.with_suffix(".py")))
            if path := next(filter(Path.is_file, files), None):
                found[name] = Module(name, str(path), path.read_bytes())
                waiting.append((found[name].source, name if path.stem == "__init__" else name.rpartition(".")[0]))
    return tuple(found[name] for name in sorted(found))


def _names_in(source: bytes, package: str) -> Iterator[str]:
    """Of all that it may import, each with the packages above it."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # importing it will say so
        return
    names = [one.name for node in nodes if isinstance(node, ast.Import) for one in node.names]
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        above = package.split(".")[: len(package.split(".")) + 1 - node.level] if node.level else []
        names += [".".join(filter(None, [*above, node.module, one.name])) for one in node.names]
    for steps in (name.removesuffix("*").strip(".").split(".") for name in names):
        yield from (".".join(steps[:end]) for end in range(1, len(steps) + 1) if steps[0])


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}

    def find_spec(self, name: str, path: Any = None, *_: Any, **__: Any) -> ModuleSpec | None:
        if module := self.modules.get(name):
            return importlib.util.spec_from_file_location(name, module.path, loader=_Loader(module))
        if any(one.startswith(f"{name}.") for one in self.modules):  # a folder with no __init__.py
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None


class _Loader(importlib.abc.SourceLoader):
    def __init__(self, module: Module) -> None:
        self._module = module

    def get_filename(self, _: str) -> str:
        return self._module.path

    def get_data(self, path: str) -> bytes:
        return self._module.source if path == self._module.path else Path(path).read_bytes()


_FINDER = _Finder()


def provide(modules: tuple[Module, ...]) -> None:
    """So that any node runs the code that the driver read, and a process that has an older copy drops it."""
    if any(_FINDER.modules.get(module.name, module) != module for module in modules):
        for module in modules:
            sys.modules.pop(module.name, None)
    _FINDER.modules |= {module.name: module for module in modules}
    if modules and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
