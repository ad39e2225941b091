"""Clipping by the norm of all tensors together."""

from __future__ import annotations

import math
from collections.abc import Sequence

from simparallel.dtypes import promote
from simparallel.frontend import launch
from simparallel.operators.accumulate import total
from simparallel.operators.adaptive import SquareSum
from simparallel.operators.arithmetic import Sqrt
from simparallel.operators.logic import Maximum
from simparallel.operators.shape import Cast
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import active
from simparallel.tracing.values import tensor_of, updating, value_of, wide

__all__ = ["clip_by_global_norm"]


def clip_by_global_norm(
    x: Sequence[Tensor], clip_norm: float = 1.0, use_norm: None = None
) -> tuple[Tensor, ...]:
    """Each tensor times `clip_norm / max(norm, clip_norm)`, with the norm of all together."""
    if use_norm is not None:
        raise ValueError("use_norm must be None: the norm is always computed.")
    if not 0 < float(clip_norm) < math.inf:
        raise ValueError(f"clip_norm must be above 0 and finite, not {clip_norm}.")
    if not isinstance(x, tuple | list) or not x:
        raise TypeError(f"clip_by_global_norm takes a tuple or a list of tensors, not {x!r}.")
    if active() is None:
        return tuple(launch.run_alone(clip_by_global_norm, x, clip_norm))
    with updating():
        squares = [SquareSum()(value_of(tensor)) for tensor in x]
        dtype = promote(*[square.dtype for square in squares])
        norm = Sqrt()(total([Cast(dtype)(square) for square in squares]))
        factor = float(clip_norm) / Maximum()(norm, float(clip_norm))
        scaled = [value * Cast(value.dtype)(factor) for value in map(wide, x)]
        return tuple([tensor_of(Cast(old.dtype)(new)) for old, new in zip(x, scaled)])
