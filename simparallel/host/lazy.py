"""Lets a package import each of its modules on first use."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any


def submodules(package: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package` that imports the module of that name."""

    def find(name: str) -> Any:
        if name.startswith("_") or not importlib.util.find_spec(f"{package}.{name}"):
            raise AttributeError(name)
        return importlib.import_module(f"{package}.{name}")

    return find
