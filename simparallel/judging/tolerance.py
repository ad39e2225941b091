"""How far an element may be from its expected value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class Tolerance:
    """An element may be off by `relative * magnitude + floor`. The floor covers underflow."""

    relative: float
    floor: float

    def of(self, magnitude: Any) -> Any:
        return self.relative * magnitude + self.floor


EXACT = Tolerance(0.0, 0.0)


def largest_finite(array: Any) -> float:
    """The largest finite element of an array that has no negative ones."""
    peak = float(np.max(array, initial=0))
    return peak if peak < np.inf else float(np.max(array, where=np.isfinite(array), initial=0))
