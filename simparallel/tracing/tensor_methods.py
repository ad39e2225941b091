"""A Tensor's operators and NumPy-like methods, each of which applies operators of the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from simparallel.dtypes import BOOL, INT32, DType, is_float
from simparallel.operators import arithmetic, division, logic, rearrange, reduce
from simparallel.operators.base import dimension
from simparallel.operators.contraction import BatchMatMul
from simparallel.operators.extrema import Argmax, Argmin
from simparallel.operators.masking import MaskedFill
from simparallel.operators.matmul import MatMul
from simparallel.operators.scan import CumSum
from simparallel.operators.shape import Cast, Reshape
from simparallel.tracing.release import replaceable


def _operator(kind: Any, *, on_booleans: Any = None, reflected: bool = False) -> Callable[..., Any]:
    """A method such as `__add__`."""

    def method(self: TensorMethods, *others: Any) -> Any:
        operands = self, *others
        if kind not in (logic.Equal, logic.NotEqual):  # MindSpore's tensors never equal a list
            operands = tuple(self._new(x) if isinstance(x, list | tuple) else x for x in operands)
        if not all(
            isinstance(x, TensorMethods | np.ndarray | np.generic | int | float) for x in operands
        ):
            return NotImplemented
        logical = on_booleans and all(getattr(x, "dtype", type(x)) == BOOL for x in operands)
        op = on_booleans() if logical else kind()
        return self._apply(op, *(operands[::-1] if reflected else operands))

    return method


def _both_ways(kind: Any, on_booleans: Any = None) -> tuple[Callable[..., Any], Callable[..., Any]]:
    forward = _operator(kind, on_booleans=on_booleans)
    return forward, _operator(kind, on_booleans=on_booleans, reflected=True)


def _listed(arguments: tuple[Any, ...]) -> Any:
    """Sizes or axes that were given one by one, or as one sequence."""
    return arguments[0] if len(arguments) == 1 else arguments


class TensorMethods:
    """They need only a shape, a dtype, and Tensor's ways to apply an operator and to take data."""

    _dtype: DType
    _apply: Callable[..., Any]
    _new: Callable[..., Any]

    if TYPE_CHECKING:
        shape: Any
        ndim: Any
        size: Any

    def __pos__(self) -> Any:
        return self

    __neg__, __abs__ = _operator(arithmetic.Neg), _operator(arithmetic.Abs)
    __invert__ = _operator(logic.LogicalNot)
    __add__, __radd__ = _both_ways(arithmetic.Add)
    __sub__, __rsub__ = _both_ways(arithmetic.Sub)
    __mul__, __rmul__ = _both_ways(arithmetic.Mul)
    __floordiv__, __rfloordiv__ = _both_ways(division.FloorDiv)
    __mod__, __rmod__ = _both_ways(division.FloorMod)
    __pow__, __rpow__ = _both_ways(division.Pow)
    __and__, __rand__ = _both_ways(logic.BitwiseAnd, logic.LogicalAnd)
    __or__, __ror__ = _both_ways(logic.BitwiseOr, logic.LogicalOr)
    __xor__, __rxor__ = _both_ways(logic.BitwiseXor, logic.NotEqual)
    __eq__, __ne__ = _operator(logic.Equal), _operator(logic.NotEqual)
    __lt__, __le__ = _operator(logic.Less), _operator(logic.LessEqual)
    __gt__, __ge__ = _operator(logic.Greater), _operator(logic.GreaterEqual)
    __hash__ = object.__hash__

    @replaceable
    def __truediv__(self, other: Any) -> Any:
        return _operator(arithmetic.RealDiv)(self, other)

    @replaceable
    def __rtruediv__(self, other: Any) -> Any:
        return _operator(arithmetic.RealDiv, reflected=True)(self, other)

    def __matmul__(self, other: Any) -> Any:
        return self._product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self._product(other, self)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """This tensor in another dtype. It is a new tensor, whatever `copy` is."""
        return self._apply(Cast(dtype), self)

    def reshape(self, *shape: Any) -> Any:
        """This tensor in another shape."""
        return self._apply(Reshape(_listed(shape)), self)

    view = reshape

    @replaceable
    def flatten(self, order: str = "C") -> Any:
        """This tensor in one dimension, row by row or, with order "F", column by column."""
        if order not in ("C", "F"):
            raise ValueError(f"order must be 'C' or 'F', not {order!r}.")
        return (self.T if order == "F" else self).reshape(-1)

    ravel = flatten

    @replaceable
    def squeeze(self, axis: Any = None) -> Any:
        """This tensor without the dimensions `axis`, or without all of size 1."""
        return self._apply(rearrange.Squeeze(() if axis is None else axis), self)

    def expand_dims(self, axis: int) -> Any:
        """This tensor with a new dimension of size 1."""
        return self._apply(rearrange.ExpandDims(axis), self)

    def expand_as(self, x: TensorMethods) -> Any:
        """This tensor, broadcast to the shape of x."""
        return self._apply(rearrange.BroadcastTo(x.shape), self)

    @replaceable
    def transpose(self, *axes: Any) -> Any:
        """This tensor with its dimensions in the order `axes`, or reversed."""
        order = _listed(axes) if axes else None
        if order is None:
            order = tuple(reversed(range(self.ndim)))
        return self._apply(rearrange.Transpose(order), self)

    @property
    def T(self) -> Any:
        """This tensor with its dimensions reversed."""
        return self.transpose()

    def swapaxes(self, axis1: int, axis2: int) -> Any:
        """This tensor with two dimensions exchanged."""
        order = list(range(self.ndim))
        first, second = dimension(axis1, self.ndim), dimension(axis2, self.ndim)
        order[first], order[second] = second, first
        return self.transpose(order)

    def abs(self) -> Any:
        """The absolute values."""
        return self.__abs__()

    @replaceable
    def clip(self, xmin: Any, xmax: Any, dtype: Any = None) -> Any:
        """The values limited to an interval, whose ends take this tensor's dtype or are None."""
        if xmin is None and xmax is None:
            raise ValueError("clip needs xmin, xmax or both.")
        x = self._combined(logic.Maximum, xmin)._combined(logic.Minimum, xmax)
        return x if dtype is None else x.astype(dtype)

    def _combined(self, kind: Any, other: Any) -> Any:
        """An operator applied to this tensor and `other`, if there is one, in this dtype."""
        if other is None:
            return self
        if not isinstance(other, TensorMethods):
            # A Python float stays one, so that a check in float64 does not see it rounded.
            plain = isinstance(other, int | float) and is_float(self._dtype)
            return self._apply(kind(), self, other if plain else self._new(other, self._dtype))
        return self._apply(kind(), self, other.astype(self._dtype))

    def masked_fill(self, mask: Any, value: Any) -> Any:
        """This tensor with `value` where the mask holds."""
        return self._apply(MaskedFill(), self, mask, value)

    def _reduced(self, kind: Any, axis: Any, keep: bool) -> Any:
        keep = bool(keep) if keep in (0, 1) else keep
        return self._apply(kind(keep_dims=keep, axis=() if axis is None else axis), self)

    def _only(self, where: Any, initial: Any) -> Any:
        """This tensor with `initial` outside `where`."""
        if where is True:
            return self
        if initial is None:
            raise ValueError("A maximum or minimum with `where` needs an `initial` value.")
        mask = where if isinstance(where, TensorMethods) else self._new(where)
        return self.masked_fill(~mask, initial)

    @replaceable
    def sum(
        self, axis: Any = None, dtype: Any = None, keepdims: bool = False, initial: Any = None
    ) -> Any:
        """The sum over `axis`, or over everything, in `dtype`. Booleans are counted in int32."""
        if dtype is None:
            dtype = INT32 if self._dtype == BOOL else self._dtype
        summed = self if dtype == self._dtype else self.astype(dtype)
        return summed._reduced(reduce.ReduceSum, axis, keepdims)._combined(arithmetic.Add, initial)

    @replaceable
    def mean(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """The mean over `axis`, or over everything."""
        return self._reduced(reduce.ReduceMean, axis, keep_dims)

    @replaceable
    def var(self, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
        """The sum of squared deviations over `axis`, divided by their number less `ddof`."""
        centred = self - self.mean(axis, keep_dims=True)
        total = (centred * centred).sum(axis, keepdims=keepdims)
        return total / (self.size // total.size - ddof)

    @replaceable
    def std(self, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
        """The square root of `var`."""
        return self._apply(arithmetic.Sqrt(), self.var(axis, ddof, keepdims))

    @replaceable
    def max(
        self, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        """The maximum over `axis`, or over everything, of `initial` and what `where` marks."""
        found = self._only(where, initial)._reduced(reduce.ReduceMax, axis, keepdims)
        return found._combined(logic.Maximum, initial)

    @replaceable
    def min(
        self, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        """The minimum over `axis`, or over everything, of `initial` and what `where` marks."""
        found = self._only(where, initial)._reduced(reduce.ReduceMin, axis, keepdims)
        return found._combined(logic.Minimum, initial)

    @replaceable
    def all(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """Whether all booleans over `axis`, or all there are, are true."""
        return self._reduced(reduce.ReduceAll, axis, keep_dims)

    @replaceable
    def any(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """Whether any boolean over `axis`, or any at all, is true."""
        return self._reduced(reduce.ReduceAny, axis, keep_dims)

    def _along(self, axis: int | None) -> tuple[Any, int]:
        return (self.flatten(), 0) if axis is None else (self, axis)

    @replaceable
    def argmax(self, axis: int | None = None) -> Any:
        """The index of the first maximum along `axis`, or in the flattened tensor."""
        x, axis = self._along(axis)
        return self._apply(Argmax(axis), x)

    @replaceable
    def argmin(self, axis: int | None = None) -> Any:
        """The index of the first minimum along `axis`, or in the flattened tensor."""
        x, axis = self._along(axis)
        return self._apply(Argmin(axis), x)

    @replaceable
    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Any:
        """The running sums along `axis`, or of the flattened tensor, converted to `dtype`.

        Booleans and integers of under 32 bits are summed in int32.
        """
        narrow = self._dtype.kind in "biu" and self._dtype.itemsize < 4
        x, axis = (self.astype(INT32) if narrow else self)._along(axis)
        sums = self._apply(CumSum(axis=axis), x)
        return sums if dtype is None else sums.astype(dtype)

    def _product(self, a: Any, b: Any) -> Any:
        """`a @ b`: a vector counts as a row or a column, and leading dimensions broadcast."""
        a, b = (x if isinstance(x, TensorMethods) else self._new(x) for x in (a, b))
        if not (a.ndim and b.ndim):
            raise ValueError(f"A matrix product cannot take a 0-d tensor: {a.shape} @ {b.shape}.")
        if b.ndim == 1:
            column = self._product(a, b.reshape(-1, 1))
            return column.reshape(column.shape[:-1])
        if a.ndim == 1:
            row = self._product(a.reshape(1, -1), b)
            return row.reshape(row.shape[:-2] + row.shape[-1:])
        if a.ndim == 2 < b.ndim:
            a = a.reshape(1, *a.shape)
        return self._apply(BatchMatMul() if a.ndim > 2 else MatMul(), a, b)
