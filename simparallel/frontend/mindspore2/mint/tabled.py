"""The functions of `mint` that only call one primitive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from simparallel.dtypes import BOOL
from simparallel.frontend import ops
from simparallel.frontend.mindspore2 import primitives
from simparallel.frontend.mindspore2.primitives import as_float

# Functions of one tensor, by their primitives. Those in the second table take integers as floats.
_PLAIN = (
    "abs:Abs neg:Neg negative:Neg sign:Sign square:Square isfinite:IsFinite isnan:IsNan isinf:IsInf"
)
_OF_FLOATS = """
    acos:ACos acosh:Acosh asin:Asin asinh:Asinh atan:Atan atanh:Atanh cos:Cos cosh:Cosh erf:Erf
    erfc:Erfc exp:Exp expm1:Expm1 log:Log log1p:Log1p reciprocal:Reciprocal rsqrt:Rsqrt
    sigmoid:Sigmoid sin:Sin sinh:Sinh sqrt:Sqrt tan:Tan tanh:Tanh floor:Floor ceil:Ceil
"""
_OF_TWO = """
    mul:Mul pow:Pow atan2:Atan2 eq:Equal ne:NotEqual not_equal:NotEqual lt:Less
    less:Less le:LessEqual less_equal:LessEqual gt:Greater greater:Greater ge:GreaterEqual
    greater_equal:GreaterEqual remainder:FloorMod fmod:Mod floor_divide:FloorDiv xlogy:Xlogy
    bitwise_and:BitwiseAnd bitwise_or:BitwiseOr bitwise_xor:BitwiseXor maximum:Maximum
    minimum:Minimum mm:MatMul bmm:BatchMatMul
"""
_LOGICAL = "logical_and:LogicalAnd logical_or:LogicalOr logical_xor:LogicalXor"


def _tabled(table: str, convert: Callable[[Any], Any]) -> dict[str, Callable[..., Any]]:
    def function_of(name: str, primitive: str) -> Callable[..., Any]:
        kind = getattr(primitives if primitive in primitives.__all__ else ops, primitive)

        def function(input: Any, other: Any = None) -> Any:
            return kind()(*map(convert, [input] if other is None else [input, other]))

        function.__name__, function.__doc__ = name, f"`ops.{primitive}()`, called."
        vars(function)["primitive"] = primitive
        return function

    return {name: function_of(name, kind) for name, kind in (x.split(":") for x in table.split())}


FUNCTIONS = _tabled(f"{_PLAIN} {_OF_TWO}", lambda x: x) | _tabled(_OF_FLOATS, as_float)
FUNCTIONS |= _tabled(_LOGICAL, lambda x: x.astype(BOOL))
