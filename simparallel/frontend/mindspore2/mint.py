"""`mindspore.mint`: functions with PyTorch's signatures, made of the operators that exist."""

from __future__ import annotations

import builtins
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simparallel.dtypes import BOOL, FLOAT32, INT64, is_float, limits
from simparallel.errors import Unsupported
from simparallel.frontend import ops
from simparallel.frontend.mindspore2 import primitives
from simparallel.frontend.mindspore2.primitives import as_float
from simparallel.operators.base import dimension, int_tuple
from simparallel.tracing.tensor import Tensor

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
_WRITTEN = """
    add addcmul all amax amin any arange argmax argmin argsort broadcast_to cat chunk clamp clip
    clone concat cumsum div divide eye flatten flip full full_like gather index_select isclose
    lerp log2 log10 logical_not logsumexp masked_fill matmul max mean min nan_to_num narrow ones
    ones_like outer permute prod repeat_interleave reshape roll round softmax sort split squeeze
    stack std sub sum swapaxes tile topk transpose tril triu trunc unbind unsqueeze var where
    zeros zeros_like
"""


def _tabled(table: str, convert: Callable[[Any], Any]) -> dict[str, Callable[..., Any]]:
    def function_of(name: str, primitive: str) -> Callable[..., Any]:
        kind = getattr(primitives if primitive in primitives.__all__ else ops, primitive)

        def function(input: Any, other: Any = None) -> Any:
            return kind()(*map(convert, [input] if other is None else [input, other]))

        function.__name__, function.__doc__ = name, f"`ops.{primitive}()`, called."
        vars(function)["primitive"] = primitive
        return function

    return {name: function_of(name, kind) for name, kind in (x.split(":") for x in table.split())}


_TABLED = _tabled(f"{_PLAIN} {_OF_TWO}", lambda x: x) | _tabled(_OF_FLOATS, as_float)
_TABLED |= _tabled(_LOGICAL, lambda x: x.astype(BOOL))
__all__ = [*_TABLED, *_WRITTEN.split()]


def __getattr__(name: str) -> Any:
    if name not in _TABLED:
        raise AttributeError(name)
    return _TABLED[name]


# Arithmetic


def add(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return ops.Add()(input, other if alpha == 1 else other * alpha)


def sub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return ops.Sub()(input, other if alpha == 1 else other * alpha)


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    kinds = {None: primitives.Div, "floor": ops.FloorDiv, "trunc": ops.TruncateDiv}
    if rounding_mode not in kinds:
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}.")
    return kinds[rounding_mode]()(input, other)


def addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return input + tensor1 * tensor2 * value


def lerp(input: Any, end: Any, weight: Any) -> Any:
    return ops.Lerp()(input, end, weight)


def log2(input: Any) -> Any:
    return ops.Log()(as_float(input)) / math.log(2)


def log10(input: Any) -> Any:
    return ops.Log()(as_float(input)) / math.log(10)


def logical_not(input: Any) -> Any:
    return ops.LogicalNot()(input.astype(BOOL))


def round(input: Any, *, decimals: int = 0) -> Any:
    if not is_float(input.dtype) and decimals == 0:
        return input
    return ops.Round()(input * 10.0**decimals) / 10.0**decimals if decimals else ops.Round()(input)


def trunc(input: Any) -> Any:
    return ops.TruncateDiv()(input, 1)


def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """An element that lies on a bound keeps its whole gradient."""
    if min is None and max is None:
        raise ValueError("clamp needs min, max or both.")
    raised = input if min is None else ops.Maximum()(input, min)
    return raised if max is None else ops.Minimum()(raised, max)


def nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if not is_float(input.dtype):
        return input
    most = float(limits(input.dtype)[2])
    for mask, value, default in (
        (ops.IsNan()(input), nan, 0.0),
        (input == math.inf, posinf, most),
        (input == -math.inf, neginf, -most),
    ):
        input = where(mask, default if value is None else value, input)
    return input


def isclose(
    input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    near = (abs(input - other) <= abs(other) * rtol + atol) & ops.IsFinite()(other)
    near = near | (input == other)
    return near | (ops.IsNan()(input) & ops.IsNan()(other)) if equal_nan else near


def where(condition: Any, input: Any, other: Any) -> Any:
    return ops.Select()(condition, input, other)


def masked_fill(input: Any, mask: Any, value: Any) -> Any:
    return ops.MaskedFill()(input, mask, value)


def matmul(input: Any, other: Any) -> Any:
    return input @ other


def outer(input: Any, vec2: Any) -> Any:
    return ops.TensorDot(0)(input, vec2)


def softmax(input: Any, dim: int, *, dtype: Any = None) -> Any:
    return ops.Softmax(dim)(_as(input, dtype))


# Making tensors


def _as(x: Any, dtype: Any) -> Any:
    return x if dtype is None or x.dtype == dtype else x.astype(dtype)


def full(size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    if isinstance(fill_value, Tensor):
        return broadcast_to(_as(fill_value, dtype), int_tuple(size, "size"))
    kind = Tensor(fill_value).dtype if dtype is None else dtype
    return ops.Fill()(kind, int_tuple(size, "size"), fill_value)


def zeros(size: Any, *, dtype: Any = None) -> Any:
    return full(size, 0.0 if dtype is None else 0, dtype=dtype)


def ones(size: Any, *, dtype: Any = None) -> Any:
    return full(size, 1.0 if dtype is None else 1, dtype=dtype)


def full_like(input: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return full(input.shape, fill_value, dtype=input.dtype if dtype is None else dtype)


def zeros_like(input: Any, *, dtype: Any = None) -> Any:
    return _as(ops.ZerosLike()(input), dtype)


def ones_like(input: Any, *, dtype: Any = None) -> Any:
    return _as(ops.OnesLike()(input), dtype)


def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None) -> Any:
    bounds = [x.asnumpy().item() if isinstance(x, Tensor) else x for x in (start, end, step)]
    bounds = [0, bounds[0], bounds[2]] if end is None else bounds
    kind = FLOAT32 if builtins.any(isinstance(x, float) for x in bounds) else INT64
    return Tensor(np.arange(*bounds), kind if dtype is None else dtype)


def eye(n: int, m: int | None = None, dtype: Any = None) -> Any:
    return Tensor(np.eye(n, m), FLOAT32 if dtype is None else dtype)


def clone(input: Any) -> Any:
    return ops.Mul()(input, Tensor(1, input.dtype))


# Reductions


def _axes(dim: Any) -> Any:
    return () if dim is None else int_tuple(dim, "dim")


def _counted(x: Any, dtype: Any) -> Any:
    """Integers and booleans are added and multiplied in int64."""
    return _as(x, INT64 if dtype is None and not is_float(x.dtype) else dtype)


def sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return ops.ReduceSum(keepdim)(_counted(input, dtype), _axes(dim))


def prod(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return ops.ReduceProd(keepdim)(_counted(input, dtype), _axes(dim))


def mean(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return ops.ReduceMean(keepdim)(_as(input, dtype), _axes(dim))


def cumsum(input: Any, dim: int, dtype: Any = None) -> Any:
    return ops.CumSum()(_counted(input, dtype), dim)


def amax(input: Any, dim: Any = (), keepdim: bool = False) -> Any:
    return ops.ReduceMax(keepdim)(input, _axes(dim))


def amin(input: Any, dim: Any = (), keepdim: bool = False) -> Any:
    return ops.ReduceMin(keepdim)(input, _axes(dim))


def all(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return ops.ReduceAll(keepdim)(_as(input, BOOL), _axes(dim))


def any(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return ops.ReduceAny(keepdim)(_as(input, BOOL), _axes(dim))


def max(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """The largest element; along `dim`, the values and their indices."""
    if isinstance(dim, Tensor):
        return primitives.Maximum()(input, dim)
    return amax(input) if dim is None else primitives.ArgMaxWithValue(dim, keepdim)(input)[::-1]


def min(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """The smallest element; along `dim`, the values and their indices."""
    if isinstance(dim, Tensor):
        return primitives.Minimum()(input, dim)
    return amin(input) if dim is None else primitives.ArgMinWithValue(dim, keepdim)(input)[::-1]


def _position(kind: Any, x: Any, dim: int | None, keepdim: bool) -> Any:
    if dim is not None:
        return kind(dim, keepdim)(x)[0]
    return kind(0)(x.reshape(-1))[0].reshape((1,) * x.ndim if keepdim else ())


def argmax(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return _position(primitives.ArgMaxWithValue, input, dim, keepdim)


def argmin(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return _position(primitives.ArgMinWithValue, input, dim, keepdim)


def var(input: Any, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Any:
    centred = input - mean(input, dim, keepdim=True)
    total = sum(centred * centred, dim, keepdim)
    return total / (input.size // total.size - correction)


def std(input: Any, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Any:
    return ops.Sqrt()(var(input, dim, correction=correction, keepdim=keepdim))


def logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    top = amax(ops.StopGradient()(input), dim, keepdim=True)
    top = where(ops.IsFinite()(top), top, 0)
    logs = ops.Log()(sum(ops.Exp()(input - top), dim, keepdim))
    return logs + top.reshape(logs.shape)


# Order


def topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    last = transpose(input, dim, -1)
    values, indices = ops.TopK()(last if largest else -last, k)
    values = transpose(values if largest else -values, dim, -1)
    return values, transpose(indices, dim, -1).astype(INT64)


def sort(input: Any, *, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    values, indices = ops.Sort(dim, descending)(input)
    return values, indices.astype(INT64)


def argsort(input: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return sort(input, dim=dim, descending=descending)[1]


# Shapes


def reshape(input: Any, shape: Any) -> Any:
    return input.reshape(shape)


def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = input.shape or (1,)
    first, last = dimension(start_dim, len(shape)), dimension(end_dim, len(shape))
    if first > last:
        raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}.")
    return input.reshape(*shape[:first], -1, *shape[last + 1 :])


def squeeze(input: Any, dim: Any = None) -> Any:
    """Without those of the dimensions that have size 1."""
    named = [dimension(x, input.ndim) for x in _axes(dim)] or range(input.ndim)
    return input.reshape([n for d, n in enumerate(input.shape) if n != 1 or d not in named])


def unsqueeze(input: Any, dim: int) -> Any:
    return ops.ExpandDims()(input, dim)


def permute(input: Any, dims: Any) -> Any:
    return ops.Transpose()(input, tuple(dims))


def transpose(input: Any, dim0: int, dim1: int) -> Any:
    same = dimension(dim0, input.ndim) == dimension(dim1, input.ndim)
    return input if same else input.swapaxes(dim0, dim1)


def swapaxes(input: Any, axis0: int, axis1: int) -> Any:
    return transpose(input, axis0, axis1)


def broadcast_to(input: Any, shape: Any) -> Any:
    return ops.BroadcastTo(tuple(shape))(input)


def tile(input: Any, dims: Any) -> Any:
    return ops.Tile()(input, (*[1] * (input.ndim - len(dims)), *dims))


def repeat_interleave(input: Any, repeats: Any, dim: int | None = None) -> Any:
    x, axis = (input.reshape(-1), 0) if dim is None else (input, dimension(dim, input.ndim))
    if not isinstance(repeats, int):
        counts = repeats.asnumpy() if isinstance(repeats, Tensor) else repeats
        return index_select(x, axis, Tensor(np.repeat(np.arange(x.shape[axis]), counts)))
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    copies = broadcast_to(x.reshape(*before, 1, *after), (*before, repeats, *after))
    return copies.reshape(*before[:-1], -1, *after)


def cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    return ops.Concat(dim)(tensors)


def stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return ops.Stack(dim)(tensors)


def unbind(input: Any, dim: int = 0) -> Any:
    return ops.Unstack(dim)(input)


def narrow(input: Any, dim: int, start: int, length: int) -> Any:
    axis = dimension(dim, input.ndim)
    begin, sizes = [0] * input.ndim, list(input.shape)
    begin[axis], sizes[axis] = start + sizes[axis] if start < 0 else start, length
    return ops.Slice()(input, tuple(begin), tuple(sizes))


def split(tensor: Any, split_size_or_sections: Any, dim: int = 0) -> Any:
    sizes, size = split_size_or_sections, tensor.shape[dim]
    if isinstance(sizes, int):
        if size % sizes == 0:
            return ops.Split(dim, size // sizes)(tensor)
        sizes = [builtins.min(sizes, size - start) for start in range(0, size, sizes)]
    if builtins.sum(sizes) != size:
        raise ValueError(f"The sections {sizes} do not add up to {size}.")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple([narrow(tensor, dim, start, length) for start, length in zip(starts, sizes)])


def chunk(input: Any, chunks: int, dim: int = 0) -> Any:
    return split(input, math.ceil(input.shape[dim] / chunks), dim)


def flip(input: Any, dims: Any) -> Any:
    return ops.ReverseV2(_axes(dims))(input)


def roll(input: Any, shifts: Any, dims: Any = None) -> Any:
    if dims is None:
        return roll(input.reshape(-1), shifts, 0).reshape(input.shape)
    for shift, dim in zip(_axes(shifts), _axes(dims), strict=True):
        if moved := shift % input.shape[dim]:
            input = cat(split(input, [input.shape[dim] - moved, moved], dim)[::-1], dim)
    return input


def tril(input: Any, diagonal: int = 0) -> Any:
    return ops.Tril(diagonal)(input)


def triu(input: Any, diagonal: int = 0) -> Any:
    return ops.Triu(diagonal)(input)


def gather(input: Any, dim: int, index: Any) -> Any:
    return ops.GatherD()(input, dim, index)


def index_select(input: Any, dim: int, index: Any) -> Any:
    if index.ndim != 1:
        raise Unsupported(f"index_select takes a vector of indices, not the shape {index.shape}.")
    return primitives.Gather()(input, index, dim)


concat, clip, divide = cat, clamp, div
