"""The structural primitives whose calls are not just tensors followed by attributes."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import numpy as np

from simparallel.dtypes import BOOL, is_float, limits
from simparallel.errors import StrategyError, Unsupported
from simparallel.frontend import sharding
from simparallel.frontend.primitive import Primitive
from simparallel.frontend.primitives.random import Random
from simparallel.operators import Operator, candidates, gather, joining, order, shape
from simparallel.operators.fields import Field, FieldLookup
from simparallel.operators.shape import one_int
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor, apply, has_array, is_traced
from simparallel.tracing.tracer import Tracer

__all__ = [
    "Cast",
    "Concat",
    "EmbeddingLookup",
    "Gather",
    "GatherD",
    "Range",
    "Reshape",
    "SparseGatherV2",
    "Split",
    "Stack",
    "UniformCandidateSampler",
    "UnsortedSegmentMax",
    "UnsortedSegmentMin",
    "Unstack",
]


def _with(op: Any, **fields: Any) -> Any:
    return dataclasses.replace(op, **fields)


class Reshape(Primitive):
    """Called with (x, shape). Where the rules take a strategy for it, that lays out a weight."""

    _operator = shape.Reshape

    def _apply(self, tracer: Tracer, op: Operator, args: tuple[Any, ...]) -> Any:
        strategy, _ = self.strategies()
        takes = tracer.settings.rulebook.reshape_takes_strategy and isinstance(args[0], Parameter)
        if strategy is None or not takes:
            return super()._apply(tracer, op, args)
        if args[0].ndim and tracer.settings.mode != "auto_parallel":  # whose search ignores it
            args = sharding.laid_out(args, strategy, "strategy of Reshape")
        return apply(op, *args)


class Cast(Primitive):
    """Conversion to another dtype. Layouts pass through it."""

    _operator = shape.Cast

    def _apply(self, tracer: Tracer, op: Any, args: tuple[Any, ...]) -> Any:
        (x,) = args
        # A number must not be rounded to 32 bits on its way to a wider dtype.
        if isinstance(x, int | float | np.number):
            value = float(x) if is_float(op.type) else np.asarray(x).astype(op.type).item()
            x = apply(shape.Fill(op.type, (), value))
        return super()._apply(tracer, op, (x,))


class _Joining(Primitive):
    def _trace(self, tracer: Tracer, input_x: Any) -> Any:  # type: ignore[override]
        if not isinstance(input_x, tuple | list):
            raise TypeError(
                f"{self.name} takes a tuple or list of tensors, not {type(input_x).__name__}."
            )
        if not input_x:
            raise ValueError(f"{self.name} needs at least one tensor.")
        return self._apply(tracer, self._op, tuple(input_x))


class Concat(_Joining):
    """Joins a sequence of tensors along `axis`. Its strategy has a tuple for each."""

    _operator = joining.Concat


class Stack(_Joining):
    """Joins a sequence of tensors along a new dimension. Its strategy has a tuple for each."""

    _operator = joining.Stack


class _Parting(Primitive):
    def _trace(self, tracer: Tracer, input_x: Any) -> Any:  # type: ignore[override]
        parts = self._apply(tracer, self._op, (input_x,))
        return parts if isinstance(parts, tuple) else (parts,)


class Split(_Parting):
    """A tuple of `output_num` equal parts along `axis`."""

    _operator = joining.Split


class Unstack(_Parting):
    """A tuple with one tensor for each index along `axis`."""

    _operator = joining.Unstack


class GatherD(Primitive):
    """Called with (x, dim, index). Each index replaces its own coordinate along `dim`."""

    _operator = gather.GatherD

    def __init__(self) -> None:
        super().__init__()

    def _trace(self, tracer: Tracer, x: Any, dim: int, index: Any) -> Any:  # type: ignore[override]
        return self._apply(tracer, _with(self._op, dim=dim), (x, index))


class _Lookup(Primitive):
    """With `manual_split` or `manual_split_with_offset`, it applies a FieldLookup."""

    def _apply(self, tracer: Tracer, op: Operator, args: tuple[Any, ...]) -> Any:
        if not self.attrs.keys().isdisjoint(gather.MANUAL_SPLITS):
            (third,) = op.arguments
            if getattr(op, third):
                raise self._refusal("manual-axis", f"its {third} must be 0")
            table, fields = args[0], self._fields()
            if not np.ndim(table) or table.shape[0] != sum(field.rows for field in fields):
                raise self._refusal(
                    "manual-rows", f"its parts must add up to a table's rows, not to {table.shape}"
                )
            if (
                self.in_strategy is None
                and tracer.settings.rulebook.manual_split_needs_strategy
                and tracer.settings.partitions
            ):
                raise self._refusal("manual-strategy", "MindSpore needs a strategy with it")
            # A step gives any parameter values, so what counts is how it was made.
            given = isinstance(table, Parameter) and has_array(table)
            op = FieldLookup(fields, third == "offset", vars(self).setdefault("_given", given))
        return super()._apply(tracer, op, args)

    def _fields(self) -> tuple[Field, ...]:
        plain, shifted = (self.attrs.get(name, ()) for name in gather.MANUAL_SPLITS)
        pairs = shifted
        if not shifted and _all_ints(plain):
            pairs = tuple(zip(plain, itertools.accumulate((0, *plain))))
        if not (pairs and isinstance(pairs, tuple)) or not all(
            _all_ints(pair) and len(pair) == 2 and pair[0] > 0 and pair[1] >= 0 for pair in pairs
        ):
            form = "(rows, offset) pairs" if shifted else "positive row counts"
            raise self._refusal("manual-form", f"{shifted or plain!r} is not a tuple of {form}")
        return tuple(Field(*pair) for pair in pairs)

    def _refusal(self, rule: str, reason: str) -> StrategyError:
        return super()._refusal(rule, f"cannot take its manual split: {reason}")


def _all_ints(items: Any) -> bool:
    return isinstance(items, tuple) and all(type(item) is int for item in items)


class Gather(_Lookup):
    """Called with (params, indices, axis). An index outside the axis is an error."""

    _operator = gather.Gather


class SparseGatherV2(_Lookup):
    """Gather. Its gradient is a dense tensor here, with the values of MindSpore's sparse one."""

    _operator = gather.SparseGatherV2


class EmbeddingLookup(_Lookup):
    """Called with (params, indices, offset). A row that the table lacks comes as zeros."""

    _operator = gather.EmbeddingLookup


class _Extremes(Primitive):
    def __init__(self) -> None:
        super().__init__()

    def _apply(self, tracer: Tracer, op: Any, args: tuple[Any, ...]) -> Any:
        dtype: Any = getattr(args[0], "dtype", BOOL)
        if is_float(dtype):
            ends = -limits(dtype)[2], limits(dtype)[2]
        else:
            ends = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return super()._apply(tracer, _with(op, initial=ends[op.reduction == "min"]), args)


class UnsortedSegmentMax(_Extremes):
    """Called with (x, segment_ids, num_segments). An empty segment gets the dtype's least."""

    _operator = gather.UnsortedSegmentMax


class UnsortedSegmentMin(_Extremes):
    """Called with (x, segment_ids, num_segments). An empty segment gets the dtype's largest."""

    _operator = gather.UnsortedSegmentMin


class UniformCandidateSampler(Random):
    """Called with the true classes. Gives drawn classes, and the expected counts of both."""

    _operator = candidates.UniformCandidateSampler

    def _trace(self, tracer: Tracer, true_classes: Any) -> Any:  # type: ignore[override]
        return self._apply(tracer, self._op, (true_classes, self._count(tracer)))


class Range(Primitive):
    """Called with the constants (start, limit, delta), of one dtype. It lies as its user needs."""

    _operator = order.Range

    def __init__(self, maxlen: int = 1000000) -> None:
        super().__init__()
        self.maxlen = one_int(maxlen, "Range's maxlen")

    def _trace(self, tracer: Tracer, start: Any, limit: Any, delta: Any) -> Any:  # type: ignore[override]
        given = start, limit, delta
        if any(isinstance(x, Parameter) or is_traced(x) for x in given):
            raise Unsupported("Range needs constants, because its shape depends on their values.")
        bounds = [x if isinstance(x, Tensor) else Tensor(x) for x in given]
        dtypes = {x.dtype for x in bounds}
        if len(dtypes) > 1 or BOOL in dtypes or any(x.ndim for x in bounds):
            raise TypeError("Range's start, limit and delta must be single numbers of one dtype.")
        start, limit, delta = (x.asnumpy().item() for x in bounds)
        result = self._apply(tracer, order.Range(start, limit, delta, dtypes.pop()), ())
        if result.size > self.maxlen:
            raise ValueError(f"Range has {result.size} elements, over its maxlen {self.maxlen}.")
        return result
