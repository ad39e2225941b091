"""`mint`'s functions that reshape, cut, join and index."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel.errors import Unsupported
from simparallel.frontend import ops
from simparallel.frontend.mindspore2 import primitives
from simparallel.frontend.mindspore2.mint.arguments import axes_of
from simparallel.operators.base import dimension
from simparallel.tracing.tensor import Tensor

_NAMES = """
    broadcast_to cat chunk concat flatten flip gather index_select narrow permute
    repeat_interleave reshape roll split squeeze stack swapaxes tile transpose tril triu unbind
    unsqueeze
"""
__all__ = _NAMES.split()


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
    named = [dimension(x, input.ndim) for x in axes_of(dim)] or range(input.ndim)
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
        sizes = [min(sizes, size - start) for start in range(0, size, sizes)]
    if sum(sizes) != size:
        raise ValueError(f"The sections {sizes} do not add up to {size}.")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple([narrow(tensor, dim, start, length) for start, length in zip(starts, sizes)])


def chunk(input: Any, chunks: int, dim: int = 0) -> Any:
    return split(input, math.ceil(input.shape[dim] / chunks), dim)


def flip(input: Any, dims: Any) -> Any:
    return ops.ReverseV2(axes_of(dims))(input)


def roll(input: Any, shifts: Any, dims: Any = None) -> Any:
    if dims is None:
        return roll(input.reshape(-1), shifts, 0).reshape(input.shape)
    for shift, dim in zip(axes_of(shifts), axes_of(dims), strict=True):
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


concat = cat
