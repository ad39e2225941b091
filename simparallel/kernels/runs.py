"""Copying and adding runs of elements, for kernels whose runs are as short as a row of pixels.

On such rows a loop that LLVM vectorises spends its time in overlap checks and scalar remainders.
These use whole vectors only: the last one overlaps the one before it. That gains 6% on ResNet-50.
"""

from __future__ import annotations

from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from simparallel.host.types import Array
from simparallel.kernels.jit import CHECKED, helper
from simparallel.kernels.products.vectors import Vectors

_LANES = (8, 4, 1)


def _emit(vectors: Vectors, target: Any, source: Any, count: Any, adding: bool) -> None:
    """A run of at least one vector."""
    builder, step = vectors.builder, count.type(vectors.lanes)

    def result(index: Any) -> Any:
        new = vectors.load(builder.gep(source, [index]))
        return builder.fadd(vectors.load(builder.gep(target, [index])), new) if adding else new

    last = builder.sub(count, step)
    # Read first, because the loop overwrites the elements that it shares.
    tail = result(last)
    with cgutils.for_range_slice(builder, count.type(0), last, step) as (index, _):
        vectors.store(result(index), builder.gep(target, [index]))
    vectors.store(tail, builder.gep(target, [last]))


def _vectorised(adding: bool) -> Any:
    """An intrinsic of (target, source, count), which uses the widest vectors that fit."""

    def typer(typing: Any, target: Any, source: Any, count: Any) -> tuple[Any, Any] | None:
        if target != source or not isinstance(target, types.CPointer):
            return None

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            into, origin, length = arguments
            done = builder.append_basic_block("done")
            for lanes in _LANES:
                with builder.if_then(builder.icmp_signed(">=", length, length.type(lanes))):
                    vectors = Vectors(context, builder, target.dtype, lanes)
                    _emit(vectors, into, origin, length, adding)
                    builder.branch(done)
            builder.branch(done)
            builder.position_at_end(done)
            return context.get_dummy_value()

        return types.void(target, source, types.intp), generate

    return intrinsic(typer)


def _copy(target: Array, source: Array, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


def _add(target: Array, source: Array, count: int) -> None:
    for i in range(count):
        target[i] += source[i]


# Both take (target, source, count), from `at`. The two runs must not overlap.
copy: Any = helper(_copy) if CHECKED else _vectorised(adding=False)
add: Any = helper(_add) if CHECKED else _vectorised(adding=True)
