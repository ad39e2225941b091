"""The random primitives, each of which counts its draws so that no two calls or steps agree."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import numpy as np

from simparallel.frontend.parameter import Parameter
from simparallel.frontend.primitive import Primitive
from simparallel.frontend.tensor import Tensor
from simparallel.frontend.tracer import Tracer
from simparallel.graph.dtypes import INT64
from simparallel.operators import random
from simparallel.operators.base import int_tuple

__all__ = ["Dropout", "DropoutGenMask", "UniformReal"]


class _Random(Primitive):
    """If both seeds are 0, the count starts at a random number, which `set_seed` fixes.

    The count is state, named "<path>.draws". So a failed step leaves it as it was, a checkpoint
    resumes the same stream, and MPI processes compare it.
    """

    _op: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        start = 0 if any(self._op.seeds) else int(np.random.randint(1, 2**31)) << 21
        self._draws = Parameter(Tensor(start, INT64), requires_grad=False)

    def _count(self, tracer: Tracer) -> Parameter:
        state, draws = tracer.graph.state, self._draws
        if draws.name not in state or state[draws.name].variable is not draws:
            path = tracer.graph.scope + (self._label or self.name)
            names = (f"{path}{f'#{n}' if n > 1 else ''}.draws" for n in itertools.count(1))
            draws.name = next(name for name in names if name not in state)
        return draws

    def _shaped(self, shape: Any) -> Any:
        return dataclasses.replace(self._op, shape=int_tuple(shape, f"{self.name}'s shape"))


class Dropout(_Random):
    """Keeps each element with `keep_prob`, divided by it. Returns that and a mask of booleans."""

    _operator = random.Dropout

    def _trace(self, tracer: Tracer, x: Any) -> Any:  # type: ignore[override]
        return self._apply(tracer, self._op, (x, self._count(tracer)))


class DropoutGenMask(_Random):
    """Called with (shape, keep_prob). Gives the mask of booleans that DropoutDoMask takes."""

    _operator = random.DropoutGenMask

    def _trace(self, tracer: Tracer, shape: Any, keep_prob: Any) -> Any:  # type: ignore[override]
        return self._apply(tracer, self._shaped(shape), (keep_prob, self._count(tracer)))


class UniformReal(_Random):
    """Called with a shape. Gives float32 in [0, 1). Its strategy describes the output."""

    _operator = random.UniformReal

    def _trace(self, tracer: Tracer, shape: Any) -> Any:  # type: ignore[override]
        return self._apply(tracer, self._shaped(shape), (self._count(tracer),))
