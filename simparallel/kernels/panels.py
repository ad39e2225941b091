"""Thin matrix products as many small ones, which OpenBLAS's AVX-512 kernels run without packing.

Only b is copied, a block at a time, into narrow panels that stay in the core's cache. That is a
tenth faster than one call of gemm, which also packs a and clears the result.
"""

from __future__ import annotations

import numpy as np

from simparallel.kernels import blas, runs
from simparallel.kernels.blas import gemm
from simparallel.kernels.jit import Array, at, kernel

# The rows and the terms of one small product, the bytes of a panel's row, and the panels at a time.
BLOCK = 60, 256, 256, 4
# A product gains from so many rows, columns and terms on, unless both rows and columns pass THIN.
LEAST, THIN = (128, 64, 64), 384


def matmul_in_turn(picks: Array, a: Array, b: Array, out: Array, ta: bool, tb: bool) -> None:
    """As its namesake in `blas`, which it calls for the products that would not gain."""
    (_, m, n), k = out.shape, b.shape[1]
    fits = m >= LEAST[0] and n >= LEAST[1] and k >= LEAST[2] and min(m, n) <= THIN
    if tb or not (fits and blas.has_small_kernels()):
        blas.matmul_in_turn(picks, a, b, out, ta, tb)
        return
    rows, terms, width, count = BLOCK
    panels = np.empty((count, terms, width // out.itemsize), out.dtype)
    for (left, right, *_), result in zip(picks.tolist(), out):
        _product(a[left], b[right], result, ta, rows, panels)


@kernel
def _product(a: Array, b: Array, out: Array, ta: bool, rows: int, panels: Array) -> None:
    (m, n), k, lda = out.shape, len(b), a.shape[1]
    count, terms, width = panels.shape
    for first in range(0, k, terms):
        depth, beta = min(terms, k - first), 1.0 * (first > 0)
        for start in range(0, n, count * width):
            stop = min(n, start + count * width)
            for term in range(depth):
                for j in range(start, stop, width):
                    place = at(panels, (j - start) * terms + term * width)
                    runs.copy(place, at(b, (first + term) * n + j), min(width, stop - j))
            for i in range(0, m, rows):
                left, tall = at(a, first * lda + i if ta else i * lda + first), min(rows, m - i)
                for j in range(start, stop, width):
                    panel, result = at(panels, (j - start) * terms), at(out, i * n + j)
                    wide = min(width, stop - j)
                    gemm(ta, False, tall, wide, depth, left, lda, panel, width, beta, result, n)
