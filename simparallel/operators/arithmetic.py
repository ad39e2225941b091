"""Arithmetic, and the few functions from which other operators are composed."""

from __future__ import annotations

import numpy as np

from simparallel.graph import Value
from simparallel.operators.base import POSITIVE
from simparallel.operators.pointwise import pointwise

# NumPy's vectorised functions and the C library's may each be this many roundings off.
LIBRARY = 8

Neg = pointwise("Neg", np.negative, lambda x: -x, lambda x, out, dout: -dout, exact=True)
Add = pointwise(
    "Add", np.add, lambda a, b: a + b, lambda a, b, out, dout: (dout, dout), additive=True
)
Sub = pointwise(
    "Sub", np.subtract, lambda a, b: a - b, lambda a, b, out, dout: (dout, -dout), additive=True
)
Mul = pointwise(
    "Mul", np.multiply, lambda a, b: a * b, lambda a, b, out, dout: (dout * b, dout * a)
)
RealDiv = pointwise(
    "RealDiv",
    np.divide,
    lambda a, b: a / b,
    lambda a, b, out, dout: (dout / b, -(dout * out) / b),
    result="float",
    domain=(None, POSITIVE),
)
Exp = pointwise(
    "Exp",
    np.exp,
    lambda x: np.exp(x),
    lambda x, out, dout: dout * out,
    result="float",
    roundings=LIBRARY,
)
Log = pointwise(
    "Log",
    np.log,
    lambda x: np.log(x),
    lambda x, out, dout: dout / x,
    result="float",
    domain=(POSITIVE,),
    roundings=LIBRARY,
)
Sqrt = pointwise(
    "Sqrt",
    np.sqrt,
    lambda x: np.sqrt(x),
    lambda x, out, dout: dout / (out * 2),
    result="float",
    domain=(POSITIVE,),
)
# 1 where the inputs are equal and 0 elsewhere, in their own dtype.
Indicator = pointwise(
    "Indicator",
    np.equal,
    lambda a, b: a == b,
    lambda a, b, out, dout: (None, None),
    public=False,
    exact=True,
)

Value.arithmetic.update({op.__name__: op() for op in (Neg, Add, Sub, Mul, RealDiv, Indicator)})
