"""Drawing classes for a sampled loss. Every rank draws the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.graph import Rule, Spec, Value
from simparallel.graph.dtypes import FLOAT32, INT32, INT64, DType
from simparallel.host.buffers import frozen
from simparallel.operators.base import Array, Domain, Draw, Sample, Shape, integers
from simparallel.operators.random import _Random
from simparallel.operators.shape import one_int

# Two draws of 24 bits make one number, so that millions of classes are equally likely.
_PLACES = np.array([1, 2.0**-24])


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
        return true_classes.dtype, FLOAT32, FLOAT32, count.dtype

    def _classes(self, true_classes: Array) -> Array:
        classes = np.arange(self.range_max)
        if self.remove_accidental_hits:
            classes = np.setdiff1d(classes, true_classes)
        self._require(len(classes))
        return classes

    def reference(self, true_classes: Array, count: Array) -> tuple[Array, ...]:
        classes, expected = self._classes(true_classes), self.num_sampled / self.range_max
        if self.unique:
            keys = self.uniform(count, (len(classes), 2)) @ _PLACES
            chosen = keys.argsort(kind="stable")[: self.num_sampled]
        else:
            keys = self.uniform(count, (self.num_sampled, 2)) @ _PLACES
            chosen = (keys * len(classes)).astype(INT64)
        counts = [np.full(shape, expected) for shape in (true_classes.shape, chosen.shape)]
        return classes[chosen], *counts, count + 1

    def kernel(self, true_classes: Array, count: Array, drawn: Array, *rest: Any) -> None:
        of_true, of_drawn, following, at = rest
        classes = self._classes(true_classes)
        halves = np.empty((len(classes) if self.unique else len(drawn), 2))
        kernels.random.uniform(
            halves, self.stream(count, following, at, 2)[0], halves.shape, (0, 0)
        )
        keys = halves @ _PLACES
        if self.unique:
            least, chosen = np.empty((1, len(drawn), 1)), np.empty((1, len(drawn), 1), INT32)
            kernels.indexed.rank(frozen(keys.reshape(1, -1, 1)), least, chosen, False)
        else:
            chosen = (keys * len(classes)).astype(INT64)
        drawn[:] = classes[chosen.ravel()]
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
