"""An import hook for `mindspore` and its submodules."""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from simparallel.arguments import one_of
from simparallel.compat.modules import MODULES
from simparallel.compat.releases import DEFAULT, RELEASES
from simparallel.errors import Unsupported, missing_name
from simparallel.tracing import release

_ROOT = "mindspore"
# As in MindSpore, a function of the same name hides each of these modules.
_HIDDEN = (("parallel", "shard"), ("common", "lazy_inline"))
_FAMILIES = ("common", "nn", "ops", "train")


class UnsupportedModule(Unsupported, ModuleNotFoundError):
    """A MindSpore module that is not provided."""


def _newer(path: str) -> tuple[str, ...] | None:
    """The modules with the names that the release adds to one of MindSpore's."""
    modules = _finder.release.modules
    family = modules.get(f"{path.partition('.')[0]}*") if path in MODULES else None
    return modules.get(path, family)


def _exists(path: str) -> bool:
    return path in MODULES or _newer(path) is not None


def _lookup(path: str, name: str) -> Any:
    """What a module has under a name, or None. A new module has the names of its family too."""
    for source in _newer(path) or ():
        if name in (module := importlib.import_module(f"simparallel.{source}")).__all__:
            return getattr(module, name)
    family = path.partition(".")[0]
    for source in MODULES.get(path, MODULES[family] if family in _FAMILIES else ()):
        if hasattr(module := importlib.import_module(f"simparallel.{source}"), name):
            return getattr(module, name)
    return None


def _is_hidden(path: str, name: str) -> bool:
    return (path, name) in _HIDDEN and _lookup(path, name) is not None


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = self.__name__[len(_ROOT) + 1 :]
        if _exists(f"{path}.{name}".lstrip(".")) and not _is_hidden(path, name):
            return importlib.import_module(f"{self.__name__}.{name}")
        found = None if name.startswith("__") else _lookup(path, name)
        if found is None:
            raise missing_name(self.__name__, name)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if not (isinstance(value, _Alias) and _is_hidden(self.__name__[len(_ROOT) + 1 :], name)):
            super().__setattr__(name, value)


class _Finder(MetaPathFinder, Loader):
    release = RELEASES[DEFAULT]

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, _, rest = fullname.partition(".")
        if root != _ROOT:
            return None
        if not _exists(rest):
            # With no `name`, `from mindspore.x import y` raises this, not its own error.
            raise UnsupportedModule(f"{fullname} is not supported by simparallel.")
        return ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _ROOT:  # a program that imports only simparallel keeps its results
            release.current = self.release
            vars(module)["__version__"] = self.release.version


_finder = _Finder()


def install(mindspore: str = DEFAULT) -> None:
    """Make `import mindspore` give simparallel, in this process, until `uninstall`.

    From that import on it follows the release `mindspore`: "2" or "1.7".
    """
    one_of("mindspore", mindspore, tuple(RELEASES))
    if _finder in sys.meta_path and _finder.release is RELEASES[mindspore]:
        return
    if _ROOT in sys.modules:
        raise RuntimeError("MindSpore is already imported, so simparallel cannot stand in for it.")
    _finder.release = RELEASES[mindspore]
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def uninstall() -> None:
    """Remove the alias."""
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
        release.current = release.OWN
        for name in [name for name, module in sys.modules.items() if isinstance(module, _Alias)]:
            del sys.modules[name]
