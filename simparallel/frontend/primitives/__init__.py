"""What `ops` offers beside the operators' own primitives: each name in a module's `__all__`."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from typing import Any


@cache
def members() -> dict[str, Any]:
    """Every name that a module here exports. No two may export the same one."""
    found: dict[str, Any] = {}
    for info in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{info.name}")
        for name in module.__all__:
            if name in found:
                raise ImportError(f"ops.{name} is defined twice, once in {module.__name__}.")
            found[name] = getattr(module, name)
    return found
