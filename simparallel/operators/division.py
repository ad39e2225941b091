"""Quotients, remainders, powers and rounding. An integer divided by 0 gives 0, as in NumPy."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.graph import Value
from simparallel.host.types import Array
from simparallel.operators.arithmetic import LIBRARY, Log, RealDiv
from simparallel.operators.base import POSITIVE
from simparallel.operators.logic import Equal, Greater, NotEqual, where
from simparallel.operators.pointwise import _Pointwise, flat, pointwise
from simparallel.operators.reduce import truncated

_STEP: dict[str, Any] = {"gradient": flat, "result": "float", "exact": True}
_DIVIDES: dict[str, Any] = {"result": "number", "domain": (None, POSITIVE)}
_GUARDED: dict[str, Any] = {"result": "float", "domain": (None, POSITIVE)}

Floor = pointwise("Floor", np.floor, lambda x: np.floor(x), **_STEP)
Ceil = pointwise("Ceil", np.ceil, lambda x: np.ceil(x), **_STEP)
Round, Rint = (
    pointwise(name, np.rint, lambda x: np.rint(x), doc="Rounds halves to even.", **_STEP)
    for name in ("Round", "Rint")
)
Reciprocal, Inv = (
    pointwise(
        name,
        np.reciprocal,
        lambda x: np.float32(1) / x,
        lambda x, out, dout: -(dout * out * out),
        result="float",
        domain=(POSITIVE,),
        doc="1 / x.",
    )
    for name in ("Reciprocal", "Inv")
)


def _truncated(a: Array, b: Array) -> Array:
    quotient = np.abs(a) // np.abs(b)
    return np.where((a < 0) != (b < 0), -quotient, quotient)


FloorDiv = pointwise(
    "FloorDiv",
    np.floor_divide,
    lambda a, b: a // b,
    flat,
    doc="The quotient, rounded down.",
    **_DIVIDES,
)
TruncateDiv = pointwise(
    "TruncateDiv",
    _truncated,
    truncated,
    flat,
    doc="The quotient, rounded towards 0.",
    **_DIVIDES,
)
FloorMod = pointwise(
    "FloorMod",
    np.mod,
    lambda a, b: a % b,
    lambda a, b, out, dout: (dout, -(dout * FloorDiv()(a, b))),
    doc="The remainder, with the divisor's sign.",
    **_DIVIDES,
)
Mod, TruncateMod = (
    pointwise(
        name,
        np.fmod,
        lambda a, b: -(abs(a) % abs(b)) if a < 0 else abs(a) % abs(b),
        lambda a, b, out, dout: (dout, -(dout * TruncateDiv()(a, b))),
        doc="The remainder, with the dividend's sign.",
        **_DIVIDES,
    )
    for name in ("Mod", "TruncateMod")
)


class _TwoWays(_Pointwise):
    """An operator whose integers take another function of numbers, `whole`, than its floats."""

    arity = 2
    result = "number"
    whole: ClassVar[Any]

    def kernel(self, *operands: Array) -> None:
        kernels.loops.apply(self.scalar if operands[0].dtype.kind == "f" else self.whole, *operands)


class Div(_TwoWays):
    """The quotient. That of integers is rounded towards 0."""

    domain = (None, POSITIVE)
    scalar, whole = staticmethod(RealDiv.scalar), staticmethod(TruncateDiv.scalar)
    formula = staticmethod(RealDiv.formula)

    def reference(self, a: Array, b: Array) -> Array:
        return a / b if a.dtype.kind == "f" else _truncated(a, b)


def _integer_power(x: Any, power: Any) -> Any:
    if power < 0:
        return (x if power % 2 else x * x) if abs(x) == 1 else x - x
    result = x - x + 1
    while power > 0:
        if power % 2:
            result *= x
        x, power = x * x, power // 2
    return result


class Pow(_TwoWays):
    """x to a power. A negative power of an integer is rounded towards 0."""

    domain = (POSITIVE,)
    roundings = LIBRARY
    scalar, whole = staticmethod(lambda x, power: x**power), staticmethod(_integer_power)

    def reference(self, x: Array, power: Array) -> Array:
        if x.dtype.kind == "f":
            # NumPy takes a lone exponent of 0.5 for a square root, which differs at -inf.
            return np.float_power(x, power)
        return np.where((power >= 0) | (np.abs(x) == 1), x ** np.abs(power), 0)

    @staticmethod
    def formula(x: Value, power: Value, out: Value, dout: Value) -> tuple[Value, Value]:
        # Without the choices, both would be 0 times infinity at x = 0.
        lower = Pow()(x, where(Equal()(power, 0), 1, power - 1))
        return dout * power * lower, dout * out * Log()(where(Greater()(x, 0), x, 1))


DivNoNan: Any = pointwise(
    "DivNoNan",
    lambda a, b: np.where(b == 0, 0, a / b),
    lambda a, b: a / b if b != 0 else b - b,
    lambda a, b, out, dout: (DivNoNan()(dout, b), -DivNoNan()(dout * out, b)),
    doc="a / b, or 0 where b is 0.",
    **_GUARDED,
)
MulNoNan: Any = pointwise(
    "MulNoNan",
    lambda a, b: np.where(b == 0, 0, a * b),
    lambda a, b: a * b if b != 0 else b,
    lambda a, b, out, dout: (MulNoNan()(dout, b), MulNoNan()(a, dout)),
    result="number",
    doc="a * b, or 0 where b is 0.",
)
Xdivy: Any = pointwise(
    "Xdivy",
    lambda a, b: np.where(a == 0, 0, a / b),
    lambda a, b: a / b if a != 0 else a,
    lambda a, b, out, dout: (where(NotEqual()(a, 0), dout / b, 0), -(dout * Xdivy()(out, b))),
    doc="a / b, or 0 where a is 0.",
    **_GUARDED,
)
Xlogy = pointwise(
    "Xlogy",
    lambda a, b: np.where(a == 0, 0, a * np.log(b)),
    lambda a, b: a * np.log(b) if a != 0 else a,
    lambda a, b, out, dout: (where(NotEqual()(a, 0), dout * Log()(b), 0), dout * Xdivy()(a, b)),
    roundings=LIBRARY,
    doc="a * log(b), or 0 where a is 0.",
    **_GUARDED,
)

Value.arithmetic["TruncateDiv"] = TruncateDiv()
