"""What `ops` offers beside the operators' own primitives: each name in a module's `__all__`."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from typing import Any

from simparallel.errors import missing_name
from simparallel.frontend.primitive import primitive_for
from simparallel.operators import REGISTRY

_OLDER_NAMES = {"GatherV2": "Gather", "Gelu": "GeLU", "Pack": "Stack", "TensorAdd": "Add"}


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


def named(name: str) -> Any:
    """What `ops.<name>` is."""
    name = _OLDER_NAMES.get(name, name)
    if not name.startswith("__") and name in members():
        return members()[name]
    operator = REGISTRY.get(name)
    if operator is None or not operator.public:
        raise missing_name("ops", name)
    return primitive_for(operator)
