"""An import hook for `mindspore` and its submodules."""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from simparallel.compat.modules import MODULES
from simparallel.errors import Unsupported, missing_name

_ROOT = "mindspore"


class UnsupportedModule(Unsupported, ModuleNotFoundError):
    """A MindSpore module that is not provided."""


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = self.__name__[len(_ROOT) + 1 :]
        if f"{path}.{name}".lstrip(".") in MODULES:
            return importlib.import_module(f"{self.__name__}.{name}")
        if not name.startswith("__"):
            for source in MODULES[path]:
                module = importlib.import_module(f"simparallel.{source}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise missing_name(self.__name__, name)


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, _, rest = fullname.partition(".")
        if root != _ROOT:
            return None
        if rest not in MODULES:
            # With no `name`, `from mindspore.x import y` raises this, not its own error.
            raise UnsupportedModule(f"{fullname} is not supported by simparallel.")
        return ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _ROOT:
            vars(module)["__version__"] = "1.7.0"


_finder = _Finder()


def install(release: str = "1.7") -> None:
    """Make `import mindspore` give simparallel, in this process, until `uninstall`."""
    if _finder in sys.meta_path:
        return
    if _ROOT in sys.modules:
        raise RuntimeError("MindSpore is already imported, so simparallel cannot stand in for it.")
    sys.meta_path.insert(0, _finder)


def uninstall() -> None:
    """Remove the alias."""
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
        for name in [name for name, module in sys.modules.items() if isinstance(module, _Alias)]:
            del sys.modules[name]
