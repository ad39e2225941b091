"""Matrix products."""

from __future__ import annotations

from functools import cache

from simparallel import kernels
from simparallel.dtypes import DType
from simparallel.graph import Rule, Value
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, floats, in_turn, wanted


def product_dtype(a: Value, b: Value) -> DType:
    """Both factors hold integers or both floats, of one dtype."""
    return a.dtype if a.dtype == b.dtype and a.dtype.kind in "iuf" else floats(a, b, same=True)


class MatMul(Operator):
    """Matrix product. Splitting k leaves each rank a partial sum."""

    transpose_a: bool = False
    transpose_b: bool = False

    linear = True
    # MindSpore 1.7 no longer reads it: out_strategy took its place.
    attributes = ("forward_reduce_scatter",)
    ndims = range(2, 3)

    def __post_init__(self) -> None:
        if not (isinstance(self.transpose_a, bool) and isinstance(self.transpose_b, bool)):
            raise TypeError("transpose_a and transpose_b must be True or False.")

    def rule(self, a: Value, b: Value) -> Rule:
        left = "km" if self.transpose_a else "mk"
        right = "nk" if self.transpose_b else "kn"
        return Rule(f"{left},{right}->mn", sum="k", device_order="mkn")

    def dtypes(self, a: Value, b: Value) -> DType:
        return product_dtype(a, b)

    def reference(self, a: Array, b: Array) -> Array:
        a, b = a.T if self.transpose_a else a, b.T if self.transpose_b else b
        # `dot` starts faster, but takes a lone element for a number, and NaN times 0 for 0.
        return a @ b if 1 in a.shape or 1 in b.shape else a.dot(b)  # type: ignore[no-any-return]

    def _in_turn(self, picks: Array, a: Array, b: Array, out: Array) -> None:
        kernels.products.panels.matmul_in_turn(picks, a, b, out, self.transpose_a, self.transpose_b)

    @in_turn(_in_turn)
    def kernel(self, a: Array, b: Array, out: Array) -> None:
        if out.dtype.kind == "f":
            self._in_turn(kernels.jit.ALONE, a[None], b[None], out[None])
        else:
            kernels.contract.integer_products(
                a[None], b[None], out[None], self.transpose_a, self.transpose_b
            )

    def gradient(self, a: Value, b: Value, out: Value, dout: Value) -> tuple[Value | None, ...]:
        of_a, of_b = _adjoints(type(self), self.transpose_a, self.transpose_b)
        da = db = None
        if wanted(a):
            da = of_a(b, dout) if self.transpose_a else of_a(dout, b)
        if wanted(b):
            db = of_b(dout, a) if self.transpose_b else of_b(a, dout)
        return da, db

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        ta, tb = draw.choice([False, True]), draw.choice([False, True])
        k, n = shape[0 if ta else 1], draw.size()
        return cls(ta, tb), [shape, (n, k) if tb else (k, n)]


@cache
def _adjoints(product: type[MatMul], ta: bool, tb: bool) -> tuple[MatMul, MatMul]:
    """The products that give the gradients of the two factors."""
    of_a = product(tb, True) if ta else product(False, not tb)
    return of_a, product(True, ta) if tb else product(not ta, False)
