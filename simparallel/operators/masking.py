"""Overwriting the elements that a mask names."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel.dtypes import BOOL, DType
from simparallel.graph import Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample
from simparallel.operators.logic import routed
from simparallel.operators.pointwise import _Pointwise, broadcastable, promoted
from simparallel.operators.shape import Cast, Fill


def _gradients(x: Value, mask: Value, value: Value, out: Value, dout: Value) -> Any:
    overwritten, kept = routed(mask, dout)
    return kept, None, overwritten


class MaskedFill(_Pointwise):
    """(x, mask, value) to x with `value`, in x's dtype, where the mask holds."""

    arity = 3
    exact = True
    scalar = staticmethod(lambda x, mask, value: value if mask else x)
    formula = staticmethod(_gradients)

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) != 3:
            raise TypeError("MaskedFill takes a tensor, a mask and a value.")
        (x,), (mask,), value = promoted(inputs[:1]), promoted(inputs[1:2]), inputs[2]
        value = Cast(x.dtype)(value) if isinstance(value, Value) else Fill(x.dtype, (), value)()
        return Operator.__call__(self, x, mask, value)

    def dtypes(self, *inputs: Value) -> DType:
        if inputs[1].dtype != BOOL:
            raise TypeError("its mask must hold booleans")
        return inputs[0].dtype

    def reference(self, x: Array, mask: Array, value: Array) -> Array:
        return np.where(mask, value, x)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, Spec(broadcastable(draw, shape), BOOL), ()]
