"""The dropout layer."""

from __future__ import annotations

from typing import Any

from simparallel.dtypes import FLOAT32, checked
from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.tracing.tensor import Tensor


class Dropout(Cell):
    """In training, keeps each element with `keep_prob`. Its primitive is `.dropout`.

    As in MindSpore, the result has the input's dtype whatever `dtype` is.
    """

    def __init__(self, keep_prob: float = 0.5, dtype: Any = FLOAT32) -> None:
        super().__init__()
        checked(dtype)
        self.dropout = ops.Dropout(keep_prob)

    @property
    def keep_prob(self) -> Any:
        """The probability of keeping an element. It can be changed."""
        return self.dropout.keep_prob

    @keep_prob.setter
    def keep_prob(self, probability: float) -> None:
        self.dropout.add_prim_attr("keep_prob", probability)

    def construct(self, x: Tensor) -> Any:
        return self.dropout(x)[0] if self.training and self.keep_prob < 1 else x
