"""Dimensions that are declared dynamic, and the sizes at which they are checked."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from simparallel.arguments import at_least

# Multiples of a divisor that share no factor, so that a split must divide the divisor itself.
_MULTIPLES = (3, 2, 5)
TRIALS = len(_MULTIPLES)


@dataclass(frozen=True, eq=False)
class Symbol:
    """Any size `divisor * n + remainder` from `min` to `max`. A `max` of 0 is no limit."""

    max: int = 0
    min: int = 1
    divisor: int = 1
    remainder: int = 0
    unique: bool = False

    def __post_init__(self) -> None:
        at_least("divisor", self.divisor, 1)
        at_least("min", self.min, 1)
        if not 0 <= self.remainder < self.divisor or 0 < self.max < self.min:
            raise ValueError(f"{self} needs a remainder below its divisor, and min up to max.")

    def allows(self, size: int) -> bool:
        return self.min <= size <= (self.max or size) and size % self.divisor == self.remainder

    def size(self, trial: int, devices: int) -> int:
        """One of its sizes. Without a divisor, it is one that any split of the ranks divides."""
        step = self.divisor if self.divisor > 1 else devices
        skipped = max(math.ceil((self.min - self.remainder) / step) - 2, 0)
        size = (_MULTIPLES[trial] + skipped) * step + self.remainder
        while self.max and size > self.max:
            size -= step if size - step >= self.min else self.divisor
        if not self.allows(size):
            raise ValueError(f"{self} allows no size.")
        return size


_ANY = Symbol()


def symbols_in(shape: Any) -> tuple[int | Symbol, ...] | None:
    """A shape with a Symbol for each None, if it has a dynamic dimension."""
    if isinstance(shape, (tuple, list)) and not {type(None), Symbol}.isdisjoint(map(type, shape)):
        return tuple([_ANY if size is None else size for size in shape])
    return None
