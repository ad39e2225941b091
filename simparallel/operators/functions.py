"""Trigonometric, hyperbolic and special functions."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from simparallel.graph import Value
from simparallel.host.types import Array
from simparallel.operators.arithmetic import LIBRARY, Exp, Rsqrt, Sign
from simparallel.operators.base import POSITIVE, Domain
from simparallel.operators.logic import Equal, where
from simparallel.operators.pointwise import pointwise

function = partial(pointwise, result="float", roundings=LIBRARY)
_UNIT = (Domain(-0.9, 0.9),)
_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)

Expm1 = function("Expm1", np.expm1, lambda x: np.expm1(x), lambda x, out, dout: dout * Exp()(x))
Log1p = function(
    "Log1p",
    np.log1p,
    lambda x: np.log1p(x),
    lambda x, out, dout: dout / (x + 1),
    domain=(Domain(-0.5, 2),),
)
Sin = function("Sin", np.sin, lambda x: np.sin(x), lambda x, out, dout: dout * Cos()(x))
Cos: Any = function("Cos", np.cos, lambda x: np.cos(x), lambda x, out, dout: -(dout * Sin()(x)))
Tan = function(
    "Tan",
    np.tan,
    lambda x: np.tan(x),
    lambda x, out, dout: dout * (out * out + 1),
    domain=(Domain(-1.2, 1.2),),
)
Asin = function(
    "Asin",
    np.arcsin,
    lambda x: np.arcsin(x),
    lambda x, out, dout: dout * Rsqrt()((1 - x) * (x + 1)),
    domain=_UNIT,
)
ACos = function(
    "ACos",
    np.arccos,
    lambda x: np.arccos(x),
    lambda x, out, dout: -(dout * Rsqrt()((1 - x) * (x + 1))),
    domain=_UNIT,
)
Atan = function("Atan", np.arctan, lambda x: np.arctan(x), lambda x, out, dout: dout / (x * x + 1))
Sinh = function("Sinh", np.sinh, lambda x: np.sinh(x), lambda x, out, dout: dout * Cosh()(x))
Cosh: Any = function("Cosh", np.cosh, lambda x: np.cosh(x), lambda x, out, dout: dout * Sinh()(x))
Asinh = function(
    "Asinh", np.arcsinh, lambda x: np.arcsinh(x), lambda x, out, dout: dout / Cosh()(out)
)
Acosh = function(
    "Acosh",
    np.arccosh,
    lambda x: np.arccosh(x),
    lambda x, out, dout: dout / Sinh()(out),
    domain=(Domain(1.2, 3),),
)
Atanh = function(
    "Atanh",
    np.arctanh,
    lambda x: np.arctanh(x),
    lambda x, out, dout: dout / ((1 - x) * (x + 1)),
    domain=_UNIT,
)


def _atan2_gradient(y: Value, x: Value, out: Value, dout: Value) -> tuple[Value, Value]:
    share = dout / (x * x + y * y)
    return share * x, -(share * y)


Atan2 = function(
    "Atan2", np.arctan2, lambda y, x: np.arctan2(y, x), _atan2_gradient, domain=(None, POSITIVE)
)


def _special(name: str) -> Callable[[Array], Any]:
    """One of SciPy's special functions, imported when it is first called."""
    return lambda x: getattr(importlib.import_module("scipy.special"), name)(x)


Erf = function(
    "Erf",
    _special("erf"),
    lambda x: math.erf(x),
    lambda x, out, dout: dout * Exp()(-(x * x)) * _TWO_OVER_ROOT_PI,
)
Erfc = function(
    "Erfc",
    _special("erfc"),
    lambda x: math.erfc(x),
    lambda x, out, dout: dout * Exp()(-(x * x)) * -_TWO_OVER_ROOT_PI,
    # SciPy rounds x * x before it takes exp, and flushes subnormal results to 0.
    magnitude=lambda x: _special("erfc")(x) * (1 + np.clip(x, 0, 30) ** 2) + 1e-290,
)


def _scaled_bessel(order: int) -> Callable[[float], float]:
    """exp(-|x|) * I(x), by its power series or, far from 0, by its asymptotic one."""

    def scalar(x: float) -> float:
        size, term, total, k = abs(np.float64(x)), 1.0, 1.0, 1
        while abs(term) > 1e-17 * total:
            if size < 25:
                term *= size * size / (4 * k * (k + order))
            else:
                term *= ((2 * k - 1) ** 2 - 4 * order) / (8 * k) / size
            total, k = total + term, k + 1
        if size < 25:
            total *= math.exp(-size) * (size / 2 if order else 1.0)
        else:
            total /= math.sqrt(2 * math.pi * size)
        return -total if order and x < 0 else total

    return scalar


def _i1e_gradient(x: Value, out: Value, dout: Value) -> Value:
    return dout * where(Equal()(x, 0), 0.5, BesselI0e()(x) - out * Sign()(x) - out / x)


BesselI0e = function(
    "BesselI0e",
    _special("i0e"),
    _scaled_bessel(0),
    lambda x, out, dout: dout * (BesselI1e()(x) - out * Sign()(x)),
    roundings=64,
    doc="The modified Bessel function of order 0, times exp(-|x|).",
)
BesselI1e: Any = function(
    "BesselI1e",
    _special("i1e"),
    _scaled_bessel(1),
    _i1e_gradient,
    roundings=64,
    doc="The modified Bessel function of order 1, times exp(-|x|).",
)
