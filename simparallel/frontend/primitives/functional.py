"""The functional forms: primitives without a strategy, called by a lower-case name."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from simparallel.frontend import ops

# The primitives whose function is their name in snake case.
_REGULAR = """
    abs acosh add asin asinh assign assign_add assign_sub atan atan2 atanh bitwise_and bitwise_or
    bitwise_xor cast ceil cos cosh depend equal erf erfc exp expand_dims expm1 fill floor floor_div
    floor_mod gather gather_d gather_nd greater greater_equal identity less less_equal log
    logical_and logical_not logical_or maximum minimum mul neg not_equal ones ones_like partial pow
    rank reduce_max reduce_mean reduce_min reduce_prod reduce_sum reshape rsqrt scalar_to_array
    scalar_to_tensor scatter_update select shape sigmoid sin sinh size slice sqrt square squeeze
    stack stop_gradient strided_slice sub tan tanh tile transpose tuple_to_array zeros zeros_like
"""
_PRIMITIVES = {name: name.title().replace("_", "") for name in _REGULAR.split()} | {
    "absolute": "Abs",
    "acos": "ACos",
    "addn": "AddN",
    "cumprod": "CumProd",
    "cumsum": "CumSum",
    "div": "RealDiv",
    "dtype": "DType",
    "floordiv": "FloorDiv",
    "floormod": "FloorMod",
    "ge": "GreaterEqual",
    "gt": "Greater",
    "isfinite": "IsFinite",
    "le": "LessEqual",
    "log1p": "Log1p",
    "neg_tensor": "Neg",
    "pows": "Pow",
    "relu": "ReLU",
    "tensor_add": "Add",
    "tensor_div": "RealDiv",
    "tensor_exp": "Exp",
    "tensor_expm1": "Expm1",
    "tensor_floordiv": "FloorDiv",
    "tensor_ge": "GreaterEqual",
    "tensor_gt": "Greater",
    "tensor_le": "LessEqual",
    "tensor_lt": "Less",
    "tensor_mod": "FloorMod",
    "tensor_mul": "Mul",
    "tensor_pow": "Pow",
    "tensor_slice": "Slice",
    "tensor_sub": "Sub",
}


def _make_range(*bounds: int) -> tuple[int, ...]:
    """`range`, as a tuple."""
    return tuple(range(*bounds))


def _make_tuple(*items: Any) -> tuple[Any, ...]:
    """Its arguments, as a tuple."""
    return items


# MindSpore's names for what Python does itself.
_PYTHON: dict[str, Callable[..., Any]] = {
    "list_len": len,
    "make_range": _make_range,
    "make_tuple": _make_tuple,
    "matmul": operator.matmul,
    "tuple_getitem": operator.getitem,
    "tuple_len": len,
}


def _function(name: str, primitive: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return getattr(ops, primitive)()(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`ops.{primitive}()`, called."
    return function


def clip_by_value(x: Any, clip_value_min: Any = None, clip_value_max: Any = None) -> Any:
    """`x`, limited to a range. One of the bounds may be None."""
    if clip_value_min is None and clip_value_max is None:
        raise ValueError("clip_by_value needs clip_value_min, clip_value_max or both.")
    if clip_value_max is not None:
        x = ops.Minimum()(x, clip_value_max)
    return x if clip_value_min is None else ops.Maximum()(x, clip_value_min)


_FUNCTIONS = {name: _function(name, primitive) for name, primitive in _PRIMITIVES.items()}
_FUNCTIONS |= {**_PYTHON, "clip_by_value": clip_by_value}
__all__ = list(_FUNCTIONS)


def __getattr__(name: str) -> Any:
    # Not module globals, where `abs` and `pow` would hide Python's own.
    if name not in _FUNCTIONS:
        raise AttributeError(name)
    return _FUNCTIONS[name]
