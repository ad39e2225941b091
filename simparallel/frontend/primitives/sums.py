"""AddN, which takes its tensors as one list."""

from __future__ import annotations

from typing import Any

from simparallel.frontend.primitive import Primitive
from simparallel.operators import arithmetic
from simparallel.tracing.tracer import Tracer

__all__ = ["AddN"]


class AddN(Primitive):
    """The sum of a list or tuple of tensors of one shape."""

    _operator = arithmetic.AddN

    def _trace(self, tracer: Tracer, x: Any) -> Any:  # type: ignore[override]
        if not isinstance(x, tuple | list):
            raise TypeError(f"AddN takes a list or tuple of tensors, not {type(x).__name__}.")
        return self._apply(tracer, self._op, tuple(x))
