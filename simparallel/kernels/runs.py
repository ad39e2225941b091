"""Copying and adding runs of elements, for kernels whose runs are as short as a row of pixels.

On such rows a loop that LLVM vectorises spends its time in overlap checks and scalar remainders.
These use whole vectors only: the last one overlaps the one before it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from simparallel.kernels.jit import CHECKED, Array, helper

_LANES = (8, 4, 1)


@helper
def inside(shift: int, stride: int, size: int, count: int) -> tuple[int, int]:
    """The range of i in [0, count) for which `i * stride + shift` lies in [0, size)."""
    low = min(count, max(0, (stride - 1 - shift) // stride))
    return low, max(low, min(count, (size - 1 - shift) // stride + 1))


def _vectorised(combine: Callable[[Any, Callable[[], Any], Callable[[], Any]], Any]) -> Any:
    """(target, source, count), where `combine(builder, old, new)` makes each vector to store."""

    def typer(typing: Any, target: Any, source: Any, count: Any) -> tuple[Any, Any] | None:
        if target != source or not isinstance(target, types.CPointer):
            return None

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            into, origin, length = arguments
            element, size = context.get_data_type(target.dtype), target.dtype.bitwidth // 8
            done = builder.append_basic_block("done")
            for lanes in _LANES:
                vector = ir.VectorType(element, lanes)

                def place(start: Any, index: Any, vector: Any = vector) -> Any:
                    return builder.bitcast(builder.gep(start, [index]), vector.as_pointer())

                def result(index: Any) -> Any:
                    return combine(
                        builder,
                        lambda: builder.load(place(into, index), align=size),
                        lambda: builder.load(place(origin, index), align=size),
                    )

                step = length.type(lanes)
                with builder.if_then(builder.icmp_signed(">=", length, step)):
                    last = builder.sub(length, step)
                    # Read first, because the loop overwrites the elements that it shares.
                    tail = result(last)
                    with cgutils.for_range_slice(builder, length.type(0), last, step) as (index, _):
                        builder.store(result(index), place(into, index), align=size)
                    builder.store(tail, place(into, last), align=size)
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
copy: Any = helper(_copy) if CHECKED else _vectorised(lambda _, old, new: new())
add: Any = helper(_add) if CHECKED else _vectorised(lambda b, old, new: b.fadd(old(), new()))
