"""Drawing classes for a sampled loss. Every rank draws the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import FLOAT32, INT32, INT64, DType
from simparallel.graph import Rule, Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Domain, Draw, Sample, integers
from simparallel.operators.random import _Random
from simparallel.operators.shape import one_int

# Four draws of 24 bits make one number, so that even 2**63 classes are equally likely.
_DIGITS, _BITS = 4, 24
_NONE = np.empty(0, INT64)


class UniformCandidateSampler(_Random):
    """Draws `num_sampled` of `range_max` classes, without the true ones if hits are removed.

    It also returns the expected count, `num_sampled / range_max`, of each true and drawn class.
    """

    num_true: int
    num_sampled: int
    unique: bool
    range_max: int
    seed: int = 0
    remove_accidental_hits: bool = False

    seed_fields = ("seed", "seed")
    writes: ClassVar[dict[int, int]] = {1: 3}
    visible = 3
    ndims = range(2, 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("num_true", "num_sampled", "range_max"):
            if one_int(getattr(self, name), name) < 1:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")
        self._require(self.range_max)

    def _require(self, classes: int) -> None:
        if classes < (self.num_sampled if self.unique else 1):
            raise ValueError(f"Cannot draw {self.num_sampled} candidates from {classes} classes.")

    def rule(self, true_classes: Value, count: Value) -> Rule:
        sizes = {"t": self.num_true, "s": self.num_sampled}
        return Rule(
            "bt,->s,bt,s,",
            whole="sbt" if self.remove_accidental_hits else "s",
            sizes=sizes,
            strategy="bt",
        )

    def dtypes(self, true_classes: Value, count: Value) -> tuple[DType, ...]:
        integers(true_classes, "true classes")
        integers(count, "counts")
        if self.range_max - 1 > np.iinfo(true_classes.dtype).max:
            raise ValueError(f"{true_classes.dtype} cannot hold {self.range_max} classes")
        return true_classes.dtype, FLOAT32, FLOAT32, count.dtype

    def _drawn(self, true_classes: Array, uniform: Array) -> Array:
        """The classes that these rows of random digits pick. Nothing has the size of the range."""
        hits = np.unique(true_classes).astype(INT64) if self.remove_accidental_hits else _NONE
        hits = hits[(hits >= 0) & (hits < self.range_max)]
        left = self.range_max - len(hits)
        self._require(left)
        places, moved = [], dict[int, int]()
        for digits in (uniform * 2**_BITS).astype(INT64).tolist():
            place = sum(digit << _BITS * i for i, digit in enumerate(digits)) % left
            places.append(moved.get(place, place))
            if self.unique:  # Fisher and Yates: the last class takes the place of the drawn one
                left -= 1
                moved[place] = moved.get(left, left)
        skipped = np.searchsorted(hits - np.arange(len(hits)), places, side="right")
        return np.array(places, INT64) + skipped

    def reference(self, true_classes: Array, count: Array) -> tuple[Array, ...]:
        drawn = self._drawn(true_classes, self.uniform(count, (self.num_sampled, _DIGITS)))
        expected = self.num_sampled / self.range_max
        counts = [np.full(shape, expected) for shape in (true_classes.shape, drawn.shape)]
        return drawn, *counts, count + 1

    def kernel(self, true_classes: Array, count: Array, drawn: Array, *rest: Any) -> None:
        of_true, of_drawn, following, at = rest
        digits = np.empty((len(drawn), _DIGITS))
        parts = self.stream(count, following, at, 2)[0]
        kernels.random.uniform(digits, parts, digits.shape, (0, 0))
        drawn[:] = self._drawn(true_classes, digits)
        for expected in (of_true, of_drawn):
            expected.fill(self.num_sampled / self.range_max)

    def gradient(self, *values: Value) -> tuple[None, None]:
        return None, None

    def domains(self, true_classes: Value, count: Value) -> Sequence[Domain | None]:
        spared = self.num_sampled if self.remove_accidental_hits else 0
        return Domain(0, max(self.range_max - spared, 1)), Domain(0, 1000)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        drawn, (unique, remove) = draw.size(), (draw.choice([False, True]) for _ in range(2))
        op = cls(shape[1], drawn, unique, drawn + draw.size(), draw.integer(1, 9), remove)
        return op, [Spec(shape, INT32), Spec((), INT64)]
