"""The random primitives, each of which counts its draws so that no two calls or steps agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any

import numpy as np

from simparallel.dtypes import INT64
from simparallel.frontend.primitive import Primitive
from simparallel.operators import random
from simparallel.operators.base import int_tuple
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import Tracer, active

__all__ = ["Dropout", "DropoutGenMask", "UniformReal"]
DRAWS = ".draws"


def new_count(start: int) -> Parameter:
    return Parameter(Tensor(start, INT64), requires_grad=False)


def made_draws(cell: Any) -> dict[str, Parameter]:
    """The counts of the random primitives that a cell's `construct` makes, as "Dropout#2"."""
    counts: dict[str, Parameter] = vars(cell).setdefault("_made_draws", {})
    return counts


def numbered(path: str, number: int) -> str:
    return path if number == 1 else f"{path}#{number}"


def free_name(path: str, taken: Container[str], numbers: dict[str, int]) -> str:
    """A name for a count at `path`. `numbers` has the last number given for each path."""
    while True:
        numbers[path] = numbers.get(path, 0) + 1
        if (name := numbered(path, numbers[path]) + DRAWS) not in taken:
            return name


class Random(Primitive):
    """If both seeds are 0, the count starts at a random number, which `set_seed` fixes.

    The count is state, named "<path>.draws". So a failed step leaves it as it was, a checkpoint
    resumes the same stream, and MPI processes compare it. A primitive that is made in `construct`
    lasts for one call, so its cell keeps the count.
    """

    _op: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tracer = active()
        if tracer is None or tracer.cell is None:
            self._draws = self._first_count()
            return
        tracer.made[self.name] = number = tracer.made.get(self.name, 0) + 1
        kept, key = made_draws(tracer.cell), numbered(self.name, number)
        if key not in kept:
            kept[key] = self._first_count()
        self._draws = kept[key]

    def _first_count(self) -> Parameter:
        return new_count(0 if any(self._op.seeds) else int(np.random.randint(1, 2**31)) << 21)

    def _targets(self) -> tuple[()]:
        return ()

    def _count(self, tracer: Tracer) -> Parameter:
        draws = self._draws
        if not tracer.uses(draws):
            path = tracer.graph.scope + (self._label or self.name)
            draws.name = free_name(path, tracer.graph.state, tracer.numbers)
        return draws

    def _shaped(self, shape: Any) -> Any:
        return dataclasses.replace(self._op, shape=int_tuple(shape, f"{self.name}'s shape"))


def count_of(primitive: Random) -> Parameter:
    return primitive._draws


class Dropout(Random):
    """Keeps each element with `keep_prob`, divided by it. Returns that and a mask of booleans."""

    _operator = random.Dropout

    def _trace(self, tracer: Tracer, x: Any) -> Any:  # type: ignore[override]
        return self._apply(tracer, self._op, (x, self._count(tracer)))


class DropoutGenMask(Random):
    """Called with (shape, keep_prob). Gives the mask of booleans that DropoutDoMask takes."""

    _operator = random.DropoutGenMask

    def _trace(self, tracer: Tracer, shape: Any, keep_prob: Any) -> Any:  # type: ignore[override]
        return self._apply(tracer, self._shaped(shape), (keep_prob, self._count(tracer)))


class UniformReal(Random):
    """Called with a shape. Gives float32 in [0, 1). Its strategy describes the output."""

    _operator = random.UniformReal

    def _trace(self, tracer: Tracer, shape: Any) -> Any:  # type: ignore[override]
        return self._apply(tracer, self._shaped(shape), (self._count(tracer),))
