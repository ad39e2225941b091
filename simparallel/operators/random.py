"""Random operators. A draw is a hash of a seed, a count of earlier draws and a global index.

Every layout therefore sees the same numbers. Each operator takes its count as a last input, and
returns the next one as a last output.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import BOOL, FLOAT32, INT64, DType, computable
from simparallel.graph import Rule, Spec, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import (
    Domain,
    Draw,
    Operator,
    Sample,
    Site,
    floats,
    int_tuple,
    integers,
)
from simparallel.operators.pointwise import real
from simparallel.operators.shape import Fill

_COUNT, _COUNTS = Spec((), INT64), Domain(0, 1000)
_PROBABILITIES = Domain(0.3, 0.9)


def _mixed(state: Array) -> Array:
    """SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


class _Random(Operator):
    positional = True
    # The fields that hold its two seeds.
    seed_fields: ClassVar[tuple[str, str]] = ("Seed0", "Seed1")

    def __post_init__(self) -> None:
        seeds = int_tuple(self.seeds, f"{type(self).__name__}'s seeds")
        if not all(0 <= seed < 2**63 for seed in seeds):
            raise ValueError(
                f"{type(self).__name__}'s seeds must be from 0 to 2**63 - 1, not {seeds}."
            )

    @property
    def seeds(self) -> tuple[int, ...]:
        return tuple([getattr(self, name) for name in self.seed_fields])

    def uniform(self, count: Array, shape: Shape) -> Array:
        """The reference's numbers: multiples of 2**-24 in [0, 1), which float32 holds exactly."""
        key, gamma = np.zeros(1, np.uint64), np.uint64(0x9E3779B97F4A7C15)
        for part in (*self.seeds, count):
            key = _mixed(key + gamma + np.asarray(part).astype(np.uint64))
        bits = _mixed(key + gamma * np.arange(math.prod(shape), dtype=np.uint64))
        return ((bits >> np.uint64(40)) / 2**24).reshape(shape)

    def stream(self, count: Array, following: Array, at: Site, operand: int) -> tuple[Any, ...]:
        """Advance the count. Returns what the kernels need to draw for one operand's shard."""
        following[...] = count + 1
        return (*map(int, self.seeds), int(count)), at.shape(operand), at.offset(operand)


def _kept(x: float, keep: bool, probability: float) -> float:
    return x / probability if keep else 0


def _lone(value: Value, what: str) -> str:
    if value.shape not in ((), (1,)):
        raise ValueError(f"its {what} must be one number")
    return "1" * value.ndim


class Dropout(_Random):
    """Keeps each element with `keep_prob`, divided by it. Returns that and a mask of booleans."""

    keep_prob: float = 0.5
    Seed0: int = 0
    Seed1: int = 0

    writes: ClassVar[dict[int, int]] = {1: 2}
    visible = 2
    ndims = range(1, 5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < real(self.keep_prob, "keep_prob") <= 1:
            raise ValueError(f"keep_prob must be above 0 and at most 1, not {self.keep_prob}.")

    def rule(self, x: Value, count: Value) -> Rule:
        dims = letters(x.ndim)
        return Rule(f"{dims},->{dims},{dims},", strategy=dims)

    def dtypes(self, x: Value, count: Value) -> tuple[DType, ...]:
        integers(count, "counts")
        return floats(x), BOOL, count.dtype

    def reference(self, x: Array, count: Array) -> tuple[Array, ...]:
        mask = self.uniform(count, x.shape) < self.keep_prob
        return np.where(mask, x / self.keep_prob, 0), mask, count + 1

    def kernel(
        self, x: Array, count: Array, y: Array, mask: Array, following: Array, at: Site
    ) -> None:
        kernels.random.below(self.keep_prob, mask, *self.stream(count, following, at, 0))
        kernels.loops.apply(_kept, x, mask, np.array(self.keep_prob, x.dtype), y)

    def gradient(self, x: Value, count: Value, y: Value, mask: Value, *rest: Any) -> Any:
        probability = Fill(computable(x.dtype), (), self.keep_prob)()
        return DropoutDoMask()(rest[1], mask, probability), None

    def domains(self, x: Value, count: Value) -> Sequence[Domain | None]:
        return None, _COUNTS

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.choice([0.9, 0.7, 1.0]), draw.integer(1, 9), draw.integer(0, 9)), [
            shape,
            _COUNT,
        ]


class DropoutGenMask(_Random):
    """Called with (shape, keep_prob). Its mask holds booleans, which MindSpore packs into bits."""

    Seed0: int = 0
    Seed1: int = 0
    shape: Shape = ()

    writes: ClassVar[dict[int, int]] = {1: 1}
    visible = 1
    follows = exact = True
    ndims = range(1, 5)

    def rule(self, keep_prob: Value, count: Value) -> Rule:
        dims = letters(len(self.shape))
        text = f"{_lone(keep_prob, 'keep_prob')},->{dims},"
        return Rule(text, sizes=dict(zip(dims, self.shape)), strategy=dims)

    def dtypes(self, keep_prob: Value, count: Value) -> tuple[DType, ...]:
        floats(keep_prob)
        integers(count, "counts")
        return BOOL, count.dtype

    def reference(self, keep_prob: Array, count: Array) -> tuple[Array, Array]:
        return self.uniform(count, self.shape) < keep_prob.item(), count + 1

    def kernel(
        self, keep_prob: Array, count: Array, mask: Array, following: Array, at: Site
    ) -> None:
        kernels.random.below(keep_prob.item(), mask, *self.stream(count, following, at, 2))

    def domains(self, keep_prob: Value, count: Value) -> Sequence[Domain | None]:
        return _PROBABILITIES, _COUNTS

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.integer(1, 9), draw.integer(0, 9), shape), [(), _COUNT]


class DropoutDoMask(Operator):
    """(x, mask, keep_prob) to x / keep_prob where the mask holds. Its strategy describes x."""

    conventional = (2,)
    ndims = range(1, 5)

    def rule(self, x: Value, mask: Value, keep_prob: Value) -> Rule:
        dims = letters(x.ndim)
        return Rule(f"{dims},{dims},{_lone(keep_prob, 'keep_prob')}->{dims}", strategy=dims)

    def dtypes(self, x: Value, mask: Value, keep_prob: Value) -> DType:
        if mask.dtype != BOOL:
            raise TypeError("its mask must hold booleans, as DropoutGenMask's does")
        floats(x, keep_prob)
        return x.dtype

    def reference(self, x: Array, mask: Array, keep_prob: Array) -> Array:
        return np.where(mask, x / keep_prob.item(), 0)

    def kernel(self, x: Array, mask: Array, keep_prob: Array, out: Array) -> None:
        kernels.loops.apply(_kept, x, mask, keep_prob.reshape(()), out)

    def gradient(self, x: Value, mask: Value, keep_prob: Value, out: Value, dout: Value) -> Any:
        return self(dout, mask, keep_prob), None, None

    def domains(self, *inputs: Value) -> Sequence[Domain | None]:
        return None, None, _PROBABILITIES

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, Spec(shape, BOOL), ()]


class UniformReal(_Random):
    """Called with a shape. Gives float32 in [0, 1). Its strategy describes the output."""

    seed: int = 0
    seed2: int = 0
    shape: Shape = ()

    seed_fields = ("seed", "seed2")
    writes: ClassVar[dict[int, int]] = {0: 1}
    visible = 1
    exact = True
    ndims = range(1, 5)

    def rule(self, count: Value) -> Rule:
        dims = letters(len(self.shape))
        return Rule(f"->{dims},", sizes=dict(zip(dims, self.shape)), strategy=dims)

    def dtypes(self, count: Value) -> tuple[DType, ...]:
        integers(count, "counts")
        return FLOAT32, count.dtype

    def reference(self, count: Array) -> tuple[Array, Array]:
        return self.uniform(count, self.shape), count + 1

    def kernel(self, count: Array, out: Array, following: Array, at: Site) -> None:
        kernels.random.uniform(out, *self.stream(count, following, at, 1))

    def domains(self, count: Value) -> Sequence[Domain | None]:
        return (_COUNTS,)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.integer(1, 9), draw.integer(0, 9), shape), [_COUNT]
