"""BinaryCrossEntropy, whose weight can be None."""

from __future__ import annotations

from typing import Any

from simparallel.frontend.primitive import Primitive
from simparallel.operators import criteria
from simparallel.tracing.tracer import Tracer

__all__ = ["BinaryCrossEntropy"]


class BinaryCrossEntropy(Primitive):
    """Called with (probabilities, labels, weight). The weight can be None or left out."""

    _operator = criteria.BinaryCrossEntropy

    def _trace(self, tracer: Tracer, logits: Any, labels: Any, weight: Any = None) -> Any:  # type: ignore[override]
        weights = () if weight is None else (weight,)
        return self._apply(tracer, self._op, (logits, labels, *weights))
