"""Varies an example of a call: other sizes, other values and other arguments.

Nothing here knows an operator. A variation that the framework rejects unsharded is drawn again.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from simparallel.dtypes import is_float
from simparallel.frameworks import values
from simparallel.frameworks.case import Operand, Placing, Step
from simparallel.host.types import Array, Shape
from simparallel.testing.cases.draws import Source

INTEGER = re.compile(r"(?<![\w.$-])-?\d+(?![\w.])")
_ARGUMENT = re.compile(rf"{INTEGER.pattern}|\bTrue\b|\bFalse\b")
_MOST_INDICES = 1 << 12


class Sample(NamedTuple):
    """An expression in which `$t0`, `$t1` and so on stand for the arrays."""

    call: str
    arrays: tuple[Array, ...]

    def step(self, operator: str) -> tuple[Array, Step]:
        others = tuple(Operand(x, Placing.whole(x.ndim)) for x in self.arrays[1:])
        return self.arrays[0], Step(operator, f"y = {self.call}", others)


def resized(draw: Source, sample: Sample, dtype: Any) -> Sample:
    """With other values, and other sizes that are equal wherever the example's are."""
    sizes: dict[int, int] = {}
    shapes = [tuple(_size(draw, sizes, size) for size in x.shape) for x in sample.arrays]
    return Sample(sample.call, _filled(draw, sample, shapes, dtype))


def varied(draw: Source, sample: Sample, lead: Shape | None, dtype: Any) -> Sample:
    """A bolder variation. The first array gets the shape `lead`, if one is given."""
    old, sizes, free = sample.arrays[0].shape, dict[int, int](), lead is None
    if lead is None:
        together = draw.one_in(2)
        lead = tuple(_size(draw, sizes if together else {}, size) for size in old)
    sizes = {before: after for before, after in zip(old, lead) if before > 1}
    shapes = [lead, *[_following(draw, x.shape, old, lead, sizes) for x in sample.arrays[1:]]]
    if len(shapes) > 1 and not draw.one_in(3):
        index = 0 if free and draw.one_in(4) else draw.integer(1, len(shapes) - 1)
        if shapes[index] and all(shapes[index]):
            shapes[index] = _on_its_own(draw, shapes[index])
    call = sample.call
    if not draw.one_in(3):
        call = with_sizes(call, {before: after for before, after in sizes.items() if before > 2})
    if draw.one_in(2):
        call = with_other_argument(draw, call)
    return Sample(call, _filled(draw, sample, shapes, dtype))


def with_other_argument(draw: Source, call: str) -> str:
    """With one integer or flag drawn anew, if it has any."""
    if not (arguments := list(_ARGUMENT.finditer(call))):
        return call
    chosen = draw.choice(arguments)
    other = {"True": "False", "False": "True"}.get(chosen[0]) or draw.integer(-2, 3)
    return f"{call[: chosen.start()]}{other}{call[chosen.end() :]}"


def with_sizes(source: str, sizes: dict[int, int]) -> str:
    """With these numbers replaced."""
    return INTEGER.sub(lambda found: str(sizes.get(int(found[0]), found[0])), source)


def as_given(sample: Sample, dtype: Any) -> Sample:
    """With the example's own values, which may have a structure: a definite matrix, say."""
    arrays = [
        np.asarray(np.rint(x * values.FINEST) / values.FINEST, dtype) if is_float(x.dtype) else x
        for x in sample.arrays
    ]
    return Sample(sample.call, tuple(arrays))


def _size(draw: Source, sizes: dict[int, int], size: int) -> int:
    if size > 1 and size not in sizes:
        sizes[size] = size if size < 10 and draw.one_in(4) else draw.choice(values.SIZES)
    return sizes.get(size, size)


def _on_its_own(draw: Source, shape: Shape) -> Shape:
    """An operator may broadcast such an operand, or take a part of the larger one."""
    if draw.one_in(3):
        return tuple(draw.integer(min(2, size), max(size - 2, min(2, size))) for size in shape)
    dim = draw.below(len(shape))
    others = [size for size in range(1, shape[dim] + 2) if size != shape[dim]]
    return (*shape[:dim], others[0] if draw.one_in(4) else draw.choice(others), *shape[dim + 1 :])


def _following(draw: Source, shape: Shape, old: Shape, new: Shape, sizes: dict[int, int]) -> Shape:
    """Another array's shape, after the first one's has changed from `old` to `new`."""
    found = []
    for dim, size in enumerate(shape):
        aligned = [d for d in (dim + len(old) - len(shape), dim) if 0 <= d < len(old)]
        same = [new[d] for d in aligned if old[d] == size]
        found.append(same[0] if same else _size(draw, sizes, size))
    return tuple(found)


def _filled(draw: Source, sample: Sample, shapes: list[Shape], dtype: Any) -> tuple[Array, ...]:
    arrays = []
    for example, shape in zip(sample.arrays, shapes):
        array = _like(draw, example, shape, dtype, shapes[0])
        in_order = (
            example.ndim and example.shape[-1] > 1 and np.all(example[..., 1:] >= example[..., :-1])
        )
        arrays.append(np.sort(array) if in_order else array)
    return tuple(arrays)


def _like(draw: Source, example: Array, shape: Shape, dtype: Any, lead: Shape) -> Array:
    """Values that an operator which takes the example's is likely to take too."""
    if example.dtype.kind == "b":
        return values.distinct(draw, shape, bool)
    own = np.unique(example[np.isfinite(example)])
    if not own.size:
        return values.distinct(draw, shape, dtype if is_float(example.dtype) else example.dtype)
    if not is_float(example.dtype):
        if example.shape == shape and draw.one_in(3):
            return example
        bound = min(max(draw.choice([int(own[-1]) + 1, *lead]), 1), _MOST_INDICES)
        least = -bound if own[0] < 0 else 0
        found = values.indices(draw, shape, least, bound, unique=own.size == example.size)
        return found.astype(example.dtype)
    if example.size > 2 and own.size <= 2:  # labels
        return np.asarray(values.generator(draw).choice(own, shape), dtype)
    low, high = max(float(own[0]), -9.0), min(float(own[-1]), 9.0)
    if own.size < 3 or low >= high:  # they do not show a range
        low, high = (0, 1) if 0 <= own[0] <= own[-1] <= 1 else (-4, 4)
    return values.distinct(draw, shape, dtype, low, high)
