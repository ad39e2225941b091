"""MindSpore 2's GradOperation, whose gradient functions are sharded outside a cell too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from simparallel.frontend import grad
from simparallel.frontend.mindspore2.transforms import GradientCalls
from simparallel.tracing.tracer import active

__all__ = ["GradOperation"]


class GradOperation(grad.GradOperation):
    """Makes the gradient function of a network. It is run and checked as that of `grad` is."""

    def __call__(self, fn: Callable[..., Any], weights: Any = None) -> Callable[..., Any]:
        traced, calls = super().__call__(fn, weights), GradientCalls(fn)

        def gradient(*args: Any) -> Any:
            return traced(*args) if active() else calls.call(traced, args, {})

        return gradient
