"""Thin matrix products as many small ones, which OpenBLAS's AVX-512 kernels run without packing.

Only b is copied, a block at a time, into narrow panels that stay in the core's cache. If b is
transposed, nothing is: rows meet rows. That is a tenth faster than one call of gemm, which packs
both operands and clears the result.
"""

from __future__ import annotations

import numpy as np

from simparallel.kernels import blas, runs
from simparallel.kernels.blas import gemm
from simparallel.kernels.jit import Array, at, kernel

Form = tuple[int, ...]
# The rows and the terms of one small product, the bytes of a panel's row, and the panels at a time.
BLOCK = 60, 256, 256, 4
# The rows, columns and terms of one with b transposed. OpenBLAS packs above 1,200 results.
DOTS = 64, 16, 800
# A product gains from so many rows, columns and terms on, unless both rows and columns pass THIN.
# With b transposed, it needs LONG terms.
LEAST, THIN, LONG = (64, 64, 64), 512, 384


def matmul_in_turn(picks: Array, a: Array, b: Array, out: Array, ta: bool, tb: bool) -> None:
    """As its namesake in `blas`, which it calls for the products that would not gain."""
    (_, m, n), k = out.shape, a.shape[1 if ta else 2]
    if not _gains(ta, tb, m, n, k):
        blas.matmul_in_turn(picks, a, b, out, ta, tb)
        return
    form = int(ta), int(tb), m, n, k, 0, a.shape[2], 0, b.shape[2], 0, 0, n
    for (left, right, *_), result in zip(picks.tolist(), out):
        _cut(a[left].ravel(), b[right].ravel(), result.ravel(), form)


def product(a: Array, b: Array, c: Array, form: Form) -> None:
    """As its namesake in `blas`, likewise."""
    (_cut if _gains(*form[:5]) else blas.product)(a, b, c, form)


def _gains(ta: int, tb: int, m: int, n: int, k: int) -> bool:
    if m < LEAST[0] or n < LEAST[1] or k < LEAST[2] or (tb and (ta or k < LONG)):
        return False
    return min(m, n) <= THIN and blas.has_small_kernels()


def _cut(a: Array, b: Array, c: Array, form: Form) -> None:
    if form[1]:
        _by_rows(a, b, c, form, DOTS)
        return
    rows, terms, width, count = BLOCK
    _by_panels(a, b, c, form, rows, np.empty((count, terms, width // c.itemsize), c.dtype))


@kernel
def _by_panels(a: Array, b: Array, c: Array, form: Form, rows: int, panels: Array) -> None:
    ta, _, m, n, k, a_at, lda, b_at, ldb, adding, c_at, ldc = form
    count, terms, width = panels.shape
    for first in range(0, k, terms):
        depth, beta = min(terms, k - first), 1.0 * (first + adding > 0)
        for start in range(0, n, count * width):
            stop = min(n, start + count * width)
            for term in range(depth):
                for j in range(start, stop, width):
                    place = at(panels, (j - start) * terms + term * width)
                    runs.copy(place, at(b, b_at + (first + term) * ldb + j), min(width, stop - j))
            for i in range(0, m, rows):
                left = at(a, a_at + (first * lda + i if ta else i * lda + first))
                for j in range(start, stop, width):
                    panel, result = at(panels, (j - start) * terms), at(c, c_at + i * ldc + j)
                    tall, wide = min(rows, m - i), min(width, stop - j)
                    gemm(
                        ta != 0,
                        False,
                        tall,
                        wide,
                        depth,
                        left,
                        lda,
                        panel,
                        width,
                        beta,
                        result,
                        ldc,
                    )


@kernel
def _by_rows(a: Array, b: Array, c: Array, form: Form, block: Form) -> None:
    _, _, m, n, k, a_at, lda, b_at, ldb, adding, c_at, ldc = form
    rows, columns, terms = block
    for first in range(0, k, terms):
        depth, beta = min(terms, k - first), 1.0 * (first + adding > 0)
        for i in range(0, m, rows):
            left, tall = at(a, a_at + i * lda + first), min(rows, m - i)
            for j in range(0, n, columns):
                right, result = at(b, b_at + j * ldb + first), at(c, c_at + i * ldc + j)
                gemm(
                    False,
                    True,
                    tall,
                    min(columns, n - j),
                    depth,
                    left,
                    lda,
                    right,
                    ldb,
                    beta,
                    result,
                    ldc,
                )
