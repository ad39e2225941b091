"""Contractions of two tensors, as batches of matrix products."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simparallel.host.types import Array, Shape
from simparallel.kernels.jit import kernel
from simparallel.kernels.products import panels


class _Stack(NamedTuple):
    """An operand as a stack of matrices. `order` is None if it needs no copy to be one."""

    order: Shape | None
    shape: Shape
    transposed: bool

    def of(self, array: Array) -> Array:
        if self.order is None:
            return array.reshape(self.shape)
        copy = np.ascontiguousarray(array.transpose(self.order)).reshape(self.shape)
        copy.flags.writeable = False  # as shards are, so that one compiled kernel serves both
        return copy


def contract(text: str, a: Array, b: Array, out: Array) -> None:
    """out = einsum(text, a, b), where "1" marks a dimension of size 1."""
    left, right, result = _stacks(text, a.shape, b.shape, out.shape)
    target = (
        out.reshape(result.shape) if result.order is None else np.empty(result.shape, out.dtype)
    )
    multiply = _products if out.dtype.kind == "f" else integer_products
    if result.transposed:
        multiply(right.of(b), left.of(a), target, not right.transposed, not left.transposed)
    else:
        multiply(left.of(a), right.of(b), target, left.transposed, right.transposed)
    if result.order is not None:
        view = out.transpose(result.order)
        view[...] = target.reshape(view.shape)


@lru_cache(maxsize=1024)
def _stacks(text: str, *shapes: Shape) -> list[_Stack]:
    operands = a, b, out = text.replace("->", ",").split(",")
    sizes = {d: size for dims, shape in zip(operands, shapes) for d, size in zip(dims, shape)}
    batch = [d for d in out if d != "1" and d in a and d in b]
    m = [d for d in out if d != "1" and d not in b]
    n = [d for d in out if d != "1" and d not in a]
    k = [d for d in a if d != "1" and d not in out]

    def stack(dims: str, rows: list[str], columns: list[str]) -> _Stack:
        present = [d for d in dims if d != "1"]
        transposed = present == batch + columns + rows != batch + rows + columns
        groups = (batch, columns, rows) if transposed else (batch, rows, columns)
        shape = tuple([math.prod([sizes[d] for d in group]) for group in groups])
        wanted = [d for group in groups for d in group]
        ones = [dim for dim, letter in enumerate(dims) if letter == "1"]
        order = None if wanted == present else (*ones, *map(dims.index, wanted))
        return _Stack(order, shape, transposed)

    return [stack(a, m, k), stack(b, k, n), stack(out, m, n)]


def _products(a: Array, b: Array, out: Array, ta: bool, tb: bool) -> None:
    panels.matmul_in_turn(_in_order(len(out)), a, b, out, ta, tb)


@lru_cache(maxsize=256)
def _in_order(count: int) -> Array:
    return np.arange(count).repeat(2).reshape(-1, 2)


@kernel
def integer_products(a: Array, b: Array, out: Array, ta: bool, tb: bool) -> None:
    """A stack of matrix products of integers, which BLAS does not have."""
    for i in range(out.shape[0]):
        for m in range(out.shape[1]):
            for n in range(out.shape[2]):
                out[i, m, n] = 0
            for k in range(a.shape[1] if ta else a.shape[2]):
                left = a[i, k, m] if ta else a[i, m, k]
                for n in range(out.shape[2]):
                    out[i, m, n] += left * (b[i, n, k] if tb else b[i, k, n])
