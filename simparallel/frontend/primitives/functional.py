"""The functional forms: primitives without a strategy, called by a lower-case name."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np

from simparallel.dtypes import FLOAT32
from simparallel.frontend.primitive import Primitive
from simparallel.frontend.primitives import named
from simparallel.tracing.tensor import Tensor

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


# The inputs of an element-wise operator, by their number. Select's are MindSpore's.
_OPERANDS = {1: ("x",), 2: ("x", "y"), 3: ("cond", "x", "y")}


def _make_range(*bounds: int) -> tuple[int, ...]:
    """`range`, as a tuple."""
    try:
        return tuple(range(*bounds))
    except TypeError as error:
        raise TypeError(f"ops.make_range(*bounds) cannot take this call: {error}.") from None


def _make_tuple(*items: Any) -> tuple[Any, ...]:
    """Its arguments, as a tuple."""
    return items


def _len(items: Any, /) -> int:
    """The number of items."""
    return len(items)


def _getitem(items: Any, index: Any, /) -> Any:
    """`items[index]`."""
    return items[index]


def _matmul(x1: Any, x2: Any, dtype: Any = None) -> Any:
    """`x1 @ x2`, cast to `dtype`. Tensors of two dtypes become float32, as in MindSpore."""
    for name, x in (("x1", x1), ("x2", x2)):
        if not isinstance(x, Tensor | np.ndarray | np.generic | list | tuple | int | float):
            raise TypeError(f"ops.matmul needs a tensor as {name}, not {type(x).__name__}.")
    if isinstance(x1, Tensor) and isinstance(x2, Tensor) and x1.dtype != x2.dtype:
        x1, x2 = x1.astype(FLOAT32), x2.astype(FLOAT32)
    return x1 @ x2 if dtype is None else named("Cast")()(x1 @ x2, dtype)


def _clip_by_value(x: Any, clip_value_min: Any = None, clip_value_max: Any = None) -> Any:
    """`x`, limited to a range. One of the bounds may be None."""
    if clip_value_min is None and clip_value_max is None:
        raise ValueError("clip_by_value needs clip_value_min, clip_value_max or both.")
    if clip_value_max is not None:
        x = named("Minimum")()(x, clip_value_max)
    return x if clip_value_min is None else named("Maximum")()(x, clip_value_min)


# The functions that are not just one primitive, called.
_PYTHON: dict[str, Callable[..., Any]] = {
    "clip_by_value": _clip_by_value,
    "list_len": _len,
    "make_range": _make_range,
    "make_tuple": _make_tuple,
    "matmul": _matmul,
    "tuple_getitem": _getitem,
    "tuple_len": _len,
}


@cache
def _signature(target: Any) -> inspect.Signature:
    """What a function takes, or what an instance of a primitive class is called with."""
    if not isinstance(target, type):
        parameters = list(inspect.signature(target).parameters.values())
    elif hasattr(target, "_answer"):
        parameters = list(inspect.signature(target._answer).parameters.values())[1:]
    elif (trace := target._trace) is not Primitive._trace:  # type: ignore[attr-defined]
        parameters = list(inspect.signature(trace).parameters.values())[2:]
    else:
        parameters = _parameters(target._operator)  # type: ignore[attr-defined]
    return inspect.Signature([x.replace(annotation=x.empty) for x in parameters])


def _parameters(operator: Any) -> list[inspect.Parameter]:
    """An operator's tensors, and then the fields that it is given at the call."""
    tensors = list(inspect.signature(operator.rule).parameters)[1:]
    names = *_OPERANDS.get(getattr(operator, "arity", 0), tensors), *operator.arguments
    defaults = {name: getattr(operator, name) for name in getattr(operator, "optional", ())}
    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return [inspect.Parameter(name, kind, default=defaults.get(name, required)) for name in names]


def _bound(name: str, target: Any, args: Any, kwargs: Any) -> inspect.BoundArguments:
    """The arguments of `ops.<name>`, or a TypeError that says what it takes."""
    signature = _signature(target)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        message = f"ops.{name}{signature} cannot take this call: {error}."
    if hasattr(target, "_operator"):
        fixed = [x for x in target._operator._names if x not in signature.parameters]
        if fixed and (len(args) > len(signature.parameters) or kwargs.keys() & fixed):
            message += f" To set {', '.join(fixed)}, construct ops.{target.__name__}(...)."
    raise TypeError(message)


def _function(name: str, primitive: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        kind = named(primitive)
        bound = _bound(name, kind, args, kwargs)
        return kind()(*bound.args, **bound.kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`ops.{primitive}()`, called."
    return function


def _checked(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(plain)
    def function(*args: Any, **kwargs: Any) -> Any:
        _bound(name, plain, args, kwargs)
        return plain(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    return function


_FUNCTIONS = {name: _function(name, primitive) for name, primitive in _PRIMITIVES.items()}
_FUNCTIONS |= {name: _checked(name, plain) for name, plain in _PYTHON.items()}
__all__ = list(_FUNCTIONS)


def __getattr__(name: str) -> Any:
    # Not module globals, where `abs` and `pow` would hide Python's own.
    if name not in _FUNCTIONS:
        raise AttributeError(name)
    return _FUNCTIONS[name]
