"""MindSpore's primitives and functions: every public operator, and what `primitives/` exports."""

from __future__ import annotations

from typing import Any

from simparallel.frontend import primitives
from simparallel.frontend.grad import GradOperation
from simparallel.frontend.primitive import Primitive
from simparallel.frontend.primitives.special import OneHot, StopGradient
from simparallel.operators import REGISTRY

__all__ = ["GradOperation", "OneHot", "Primitive", "StopGradient"]


def __getattr__(name: str) -> Any:
    found = primitives.named(name)
    operator = REGISTRY.get(name)
    if operator and operator.__module__.startswith("simparallel."):  # a user's may be defined again
        globals()[name] = found
    return found


def __dir__() -> list[str]:
    public = [name for name, operator in REGISTRY.items() if operator.public]
    return sorted({*__all__, *primitives.members(), *public})
