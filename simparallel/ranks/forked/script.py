"""A user's script, and the frameworks that it imports."""

from __future__ import annotations

import ast
import importlib.util
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path


@dataclass(frozen=True)
class Script:
    """A file, or with `is_module` the name that `python -m` takes."""

    name: str
    arguments: Sequence[str] = ()
    is_module: bool = False

    @property
    def folder(self) -> str:
        """What Python puts first on its path."""
        return os.getcwd() if self.is_module else str(Path(self.name).resolve().parent)

    def path(self) -> Path:
        if not self.is_module:
            if not Path(self.name).is_file():
                raise FileNotFoundError(f"There is no script at {self.name}.")
            return Path(self.name)
        roots = [self.folder, *sys.path]
        found = _source(f"{self.name}.__main__", roots) or _source(self.name, roots)
        if found is None and importlib.util.find_spec(self.name.partition(".")[0]):
            found = Path(os.devnull)  # an editable install, which only an import can find
        if found is None:
            raise FileNotFoundError(f"There is no module named {self.name}.")
        return found

    def run(self) -> None:
        """Run it as `__main__`, in a process that has no other use."""
        sys.argv = [self.name, *self.arguments]
        sys.path.insert(0, self.folder)
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(self.name, run_name="__main__")

    def imports(self) -> set[str]:
        """The modules that it imports, directly or through the files beside it."""
        names: set[str] = set()
        pending = [self.path()]
        while pending:
            for name in set(_imported(pending.pop())) - names:
                names.add(name)
                if source := _source(name, [self.folder]):
                    pending.append(source)
        return names


def _source(name: str, roots: Sequence[str]) -> Path | None:
    """A module's file, found without running its packages."""
    spec = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, roots)
        if spec is None:
            return None
        roots = [os.path.join(root, part) for root in roots]
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _imported(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # running it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
