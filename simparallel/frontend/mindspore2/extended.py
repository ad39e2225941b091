"""The primitives of `ops.auto_generate`, which take their attributes at the call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from simparallel.dtypes import INT64
from simparallel.errors import Unsupported
from simparallel.frontend import ops, sharding
from simparallel.frontend.mindspore2 import functional, mint, primitives
from simparallel.frontend.mindspore2.mint.arguments import axes_of, counted, in_dtype
from simparallel.frontend.primitive import Primitive
from simparallel.operators.base import dimension
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import Tracer


class _Extended(Primitive):
    """`_call(own, *arguments)`, in which `own(primitive)` gives that one this one's strategy."""

    _call: ClassVar[Callable[..., Any]]

    def __init__(self) -> None:
        """Its attributes come with the call."""

    def _trace(self, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        return type(self)._call(self._lend, *args, **kwargs)

    def _lend(self, primitive: Primitive, order: tuple[int, ...] | None = None) -> Any:
        """`order` says which of this one's tuples each of the other's inputs takes."""
        inputs, outputs = self.strategies()
        if inputs and order and len(inputs) == len(order):
            inputs = tuple([inputs[index] for index in order])
        return primitive.shard(inputs, outputs).set_prim_instance_name(self._label or self.name)


class _Composed(_Extended):
    """`_call(*arguments)`, made of several operators. They follow its inputs' layouts."""

    # The argument that names a dimension which MindSpore keeps whole: its place and its default.
    _whole: ClassVar[tuple[int, int] | None] = None

    def _trace(self, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        strategy, _ = self.strategies()
        if strategy and tracer.settings.partitions:
            tensors = [x for x in args if isinstance(x, Tensor)]
            self._require_legal(tracer, args, tensors)
            label = self._label or self.name
            laid = iter([sharding.pinned(x, entry, label) for x, entry in zip(tensors, strategy)])
            args = tuple([next(laid) if isinstance(x, Tensor) else x for x in args])
        if self.out_strategy:
            raise Unsupported(f"An out_strategy for {self.name} is not supported.")
        with sharding.following(tracer):
            return type(self)._call(*args, **kwargs)

    def _require_legal(self, tracer: Tracer, args: tuple[Any, ...], tensors: list[Tensor]) -> None:
        counts, rule, reason = self.in_strategy, "", ""
        if len(counts) != len(tensors):
            rule, reason = "G1", f"needs {len(tensors)} tuples, one per tensor, not {len(counts)}"
        elif self._whole:
            place, default = self._whole
            dim = args[place] if place < len(args) else default
            if len(counts[0]) == tensors[0].ndim and counts[0][dimension(dim, len(counts[0]))] > 1:
                rule, reason = "unsplit-axis", f"cannot split dimension {dim}, which it works along"
        elif len({x.shape for x in tensors}) == 1 and len(set(counts)) > 1:
            rule, reason = "agreement", f"must split its inputs alike, not as {counts}"
        if rule:
            raise self._refusal(rule, reason)


def _mean(own: Any, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return own(ops.ReduceMean(keepdim))(in_dtype(x, dtype), axes_of(dim))


def _sum(own: Any, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return own(ops.ReduceSum(keepdim))(counted(x, dtype), axes_of(dim))


def _sort(own: Any, x: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    values, indices = own(ops.Sort(dim, descending))(x)
    return values, indices.astype(INT64)


def _slice(own: Any, x: Any, dim: int, start: int, end: int, step: int) -> Any:
    begin, stop, strides = [0] * x.ndim, list(x.shape), [1] * x.ndim
    begin[dim], stop[dim], strides[dim] = slice(start, end, step).indices(x.shape[dim])
    return own(ops.StridedSlice())(x, tuple(begin), tuple(stop), tuple(strides))


def _embedding(own: Any, indices: Any, table: Any, padding_idx: None = None) -> Any:
    if padding_idx is not None:
        raise Unsupported("Embedding's padding_idx is not supported; ops.embedding takes one.")
    return own(ops.Gather(), (1, 0))(table, indices, 0)


def _resize(own: Any, x: Any, size: Any, **options: bool) -> Any:
    sizes = size.asnumpy().tolist() if isinstance(size, Tensor) else size
    return own(ops.ResizeBilinear(tuple(sizes), **options))(x)


_LENDING: dict[str, Callable[..., Any]] = {
    "CumsumExt": lambda own, x, dim, dtype=None: own(ops.CumSum())(counted(x, dtype), dim),
    "Embedding": _embedding,
    "IndexSelect": lambda own, x, dim, index: own(primitives.Gather())(x, index, dim),
    "Max": lambda own, x: own(ops.ReduceMax())(x),
    "MeanExt": _mean,
    "Min": lambda own, x: own(ops.ReduceMin())(x),
    "OneHotExt": lambda own, x, depth, on, off, axis=-1: own(ops.OneHot(axis))(x, depth, on, off),
    "Outer": lambda own, x, y: own(ops.TensorDot(0))(x, y),
    "RemainderScalarTensor": lambda own, number, x: own(ops.FloorMod())(number, x),
    "RemainderTensorScalar": lambda own, x, number: own(ops.FloorMod())(x, number),
    "RemainderTensorTensor": lambda own, x, y: own(ops.FloorMod())(x, y),
    "SliceExt": _slice,
    "SortExt": _sort,
    "SumExt": _sum,
}
# Each with the argument that names the dimension that it keeps whole, if it has one.
_COMPOSED: dict[str, tuple[Callable[..., Any], tuple[int, int] | None]] = {
    "AddExt": (lambda x, y, alpha=1: mint.add(x, y, alpha=alpha), None),
    "AddcmulExt": (lambda x, y, z, value=1: mint.addcmul(x, y, z, value=value), None),
    "LeakyReLUExt": (functional.leaky_relu, None),
    "MaxDim": (mint.max, (1, 0)),
    "MinDim": (mint.min, (1, 0)),
    "RepeatInterleaveInt": (mint.repeat_interleave, None),
    "SoftplusExt": (functional.softplus, None),
    "SplitTensor": (mint.split, (2, 0)),
    "SplitWithSize": (mint.split, (2, 0)),
    "SubExt": (lambda x, y, alpha=1: mint.sub(x, y, alpha=alpha), None),
    "TopkExt": (mint.topk, (2, -1)),
    "Trunc": (mint.trunc, None),
}
_KINDS: dict[str, type] = {
    **{name: type(name, (_Extended,), {"_call": call}) for name, call in _LENDING.items()},
    **{
        name: type(name, (_Composed,), {"_call": call, "_whole": whole})
        for name, (call, whole) in _COMPOSED.items()
    },
}


class _Configured(_Composed):
    """One whose constructor takes the arguments that follow its tensors."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._given = args, kwargs

    def _trace(self, tracer: Tracer, *tensors: Any) -> Any:  # type: ignore[override]
        return super()._trace(tracer, *tensors, *self._given[0], **self._given[1])


class NanToNum(_Configured):
    """Replaces NaN and the infinities."""

    _call = mint.nan_to_num


class IsClose(_Configured):
    """Whether two tensors are within a tolerance of each other."""

    _call = mint.isclose


class SplitV(_Configured):
    """Cuts dimension `split_dim` into parts of `size_splits`, of which one may be -1."""

    _whole = 2, 0

    def __init__(self, size_splits: Sequence[int], split_dim: int, num_split: int) -> None:
        if len(size_splits) != num_split:
            raise ValueError(f"size_splits {size_splits} must have num_split={num_split} sizes.")
        super().__init__(size_splits, split_dim)

    @staticmethod
    def _call(x: Any, sizes: Sequence[int], dim: int) -> Any:  # type: ignore[override]
        rest = x.shape[dim] - sum([size for size in sizes if size != -1])
        return mint.split(x, [rest if size == -1 else size for size in sizes], dim)


class PadV3(_Extended):
    """Called with (x, paddings, value). The paddings are constant, last dimension first."""

    def __init__(self, mode: str = "constant", paddings_contiguous: bool = True) -> None:
        if mode != "constant" or not paddings_contiguous:
            raise Unsupported("PadV3 supports only the mode 'constant', with contiguous paddings.")

    def _trace(self, tracer: Tracer, x: Any, paddings: Any, value: Any = None) -> Any:  # type: ignore[override]
        amounts = paddings.asnumpy().tolist() if isinstance(paddings, Tensor) else paddings
        if self.in_strategy and tracer.settings.partitions:
            for count, before, after in zip(self.in_strategy[0][::-1], amounts[::2], amounts[1::2]):
                if count > 1 and (before or after):
                    raise self._refusal("unsplit-axis", "cannot split a dimension that it pads")
            x = sharding.pinned(x, self.strategies()[0][0], self._label or self.name)
        with sharding.following(tracer):
            return functional.pad(x, amounts, value=value)


class ResizeBilinearV2(_Extended):
    """Called with (x, size)."""

    def __init__(self, align_corners: bool = False, half_pixel_centers: bool = False) -> None:
        self.align_corners, self.half_pixel_centers = align_corners, half_pixel_centers

    def _trace(self, tracer: Tracer, x: Any, size: Any) -> Any:  # type: ignore[override]
        corners, centres = self.align_corners, self.half_pixel_centers
        return _resize(self._lend, x, size, align_corners=corners, half_pixel_centers=centres)


class StackExt(ops.Stack):  # type: ignore[name-defined]
    """Stack, whose attribute is named `dim`."""

    def __init__(self, dim: int = 0) -> None:
        super().__init__(dim)


_KINDS |= {
    kind.__name__: kind for kind in (IsClose, NanToNum, PadV3, ResizeBilinearV2, SplitV, StackExt)
}
_OTHERS = {
    "EluExt": ops.Elu,
    "_get_cache_prim": lambda kind: kind,
    "addcmul_ext_op": _KINDS["AddcmulExt"](),
    "add_ext": _COMPOSED["AddExt"][0],
    "sub_ext": _COMPOSED["SubExt"][0],
}
__all__ = [*_KINDS, *_OTHERS]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return _KINDS.get(name) or _OTHERS[name]
