"""`mint`'s element-wise functions and products."""

from __future__ import annotations

import math
from typing import Any

from simparallel.dtypes import BOOL, is_float, limits
from simparallel.frontend import ops
from simparallel.frontend.mindspore2 import primitives
from simparallel.frontend.mindspore2.mint.arguments import in_dtype
from simparallel.frontend.mindspore2.primitives import as_float

_NAMES = """
    add addcmul clamp clip div divide isclose lerp log10 log2 logical_not masked_fill matmul
    nan_to_num outer round softmax sub trunc where
"""
__all__ = _NAMES.split()


def add(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return ops.Add()(input, other if alpha == 1 else other * alpha)


def sub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return ops.Sub()(input, other if alpha == 1 else other * alpha)


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    kinds = {None: primitives.Div, "floor": ops.FloorDiv, "trunc": ops.TruncateDiv}
    if rounding_mode not in kinds:
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}.")
    return kinds[rounding_mode]()(input, other)


def addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return input + tensor1 * tensor2 * value


def lerp(input: Any, end: Any, weight: Any) -> Any:
    return ops.Lerp()(input, end, weight)


def log2(input: Any) -> Any:
    return ops.Log()(as_float(input)) / math.log(2)


def log10(input: Any) -> Any:
    return ops.Log()(as_float(input)) / math.log(10)


def logical_not(input: Any) -> Any:
    return ops.LogicalNot()(input.astype(BOOL))


def round(input: Any, *, decimals: int = 0) -> Any:
    if not is_float(input.dtype) and decimals == 0:
        return input
    return ops.Round()(input * 10.0**decimals) / 10.0**decimals if decimals else ops.Round()(input)


def trunc(input: Any) -> Any:
    return ops.TruncateDiv()(input, 1)


def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """An element that lies on a bound keeps its whole gradient."""
    if min is None and max is None:
        raise ValueError("clamp needs min, max or both.")
    raised = input if min is None else ops.Maximum()(input, min)
    return raised if max is None else ops.Minimum()(raised, max)


def nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if not is_float(input.dtype):
        return input
    most = float(limits(input.dtype)[2])
    for mask, value, default in (
        (ops.IsNan()(input), nan, 0.0),
        (input == math.inf, posinf, most),
        (input == -math.inf, neginf, -most),
    ):
        input = where(mask, default if value is None else value, input)
    return input


def isclose(
    input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    near = (abs(input - other) <= abs(other) * rtol + atol) & ops.IsFinite()(other)
    near = near | (input == other)
    return near | (ops.IsNan()(input) & ops.IsNan()(other)) if equal_nan else near


def where(condition: Any, input: Any, other: Any) -> Any:
    chosen = ops.Select()(condition, input, other)
    return chosen.astype("int64") if type(input) is type(other) is int else chosen


def masked_fill(input: Any, mask: Any, value: Any) -> Any:
    return ops.MaskedFill()(input, mask, value)


def matmul(input: Any, other: Any) -> Any:
    return input @ other


def outer(input: Any, vec2: Any) -> Any:
    return ops.TensorDot(0)(input, vec2)


def softmax(input: Any, dim: int, *, dtype: Any = None) -> Any:
    return ops.Softmax(dim)(in_dtype(input, dtype))


clip, divide = clamp, div
