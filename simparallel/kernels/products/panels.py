"""Thin matrix products, in `registers`.

b is copied, a block at a time, into narrow panels that stay in the core's cache. a is read where it
lies, unless it is transposed. gemm copies both and clears the result, which a thin product has too
little work to repay.
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simparallel.host.buffers import aligned, frozen
from simparallel.host.types import Array
from simparallel.kernels.jit import ALONE, at, helper, kernel
from simparallel.kernels.products import blas, registers
from simparallel.kernels.products.blas import Form
from simparallel.kernels.products.registers import ROW_BYTES, ROWS
from simparallel.kernels.products.vectors import BYTES

# At most so many panels at a time, so many terms in each, and so many in all. They fill 0.6 of the
# core's cache, which is 1 MB beside AVX-512 and half that beside AVX2.
BLOCK = (7, 400, 2400) if BYTES == 64 else (24, 400, 4800)
# So many more panels hold some rows of a transposed a.
_STRIP = 1 if BYTES == 64 else 3
# A product gains from so many rows, columns, terms and multiply-adds on, unless both its rows and
# its columns pass THIN.
LEAST, THIN = (32, 16, 16, 1 << 20), 1000
# The same for a product of under _FEW rows, if gemm would copy b. With AVX-512 it reads one that is
# not transposed where it lies.
FEW_ROWS, _FEW, _BLAS_COPIES = (1, 64, 48, 1 << 16), 48, BYTES < 64
# A call from Python takes as long as copying so many elements.
CALL = 1 << 16
# The next panels are fetched during so many rows. Any earlier, they would evict the present ones.
_LAST_ROWS = 8 * ROWS
_LINE_BYTES = 64


class Left(NamedTuple):
    """a[i, k] is `flat[rows[i] + terms[k]]`. If it is `transposed`, `rows[i]` is i."""

    flat: Array
    rows: Array
    terms: Array
    transposed: bool = False


class Right(NamedTuple):
    """b[k, j] is `flat[terms[k] + j * step]`. Unless `step` is 1, `terms[k]` is k."""

    flat: Array
    terms: Array
    columns: int
    step: int = 1


def matmul_in_turn(picks: Array, a: Array, b: Array, out: Array, ta: bool, tb: bool) -> None:
    """Stacks of matrices. Sizes alone decide whether a product runs here or in `blas`."""
    (_, m, n), k = out.shape, a.shape[1 if ta else 2]
    form = int(ta), int(tb), m, n, k, 0, a.shape[2], 0, b.shape[2], 0, 0, n
    copied = tb or (_BLAS_COPIES and n <= THIN)
    few = m < _FEW and copied and not ta and repays(m, n, k, FEW_ROWS)
    if few and _shares_enough(picks[:, 1], n * k):
        _sharing(picks, a, b, out, tb)
    elif few or _gains(m, n, k):
        _strided(picks, a.ravel(), b.ravel(), out.ravel(), form)
    else:
        blas.products(picks, a.ravel(), b.ravel(), out.ravel(), form)


def product(a: Array, b: Array, c: Array, form: Form) -> None:
    """One product, of parts of flat arrays."""
    if _gains(*form[2:5]):
        _strided(ALONE, a, b, c, form)
    else:
        blas.products(ALONE, a, b, c, form)


def _shares_enough(rights: Array, size: int) -> bool:
    copies = 1 + int(np.count_nonzero(rights[1:] != rights[:-1]))
    return (len(rights) - copies) * size >= copies * CALL


def _sharing(picks: Array, a: Array, b: Array, out: Array, tb: bool) -> None:
    """Products of few rows. Neighbouring turns that read the same b copy it once.

    That is 4 times as fast on 512 ranks, and each element is still summed in the same order.
    """
    (_, m, n), k, first = out.shape, a.shape[2], 0
    for right, turns in itertools.groupby(picks.tolist(), key=lambda pick: pick[1]):
        lefts = np.array([pick[0] for pick in turns])
        rows = frozen(np.add.outer(lefts * m * k, steps(m, k)).ravel())
        columns = Right(b[right].ravel(), steps(k, 1 if tb else n), n, k if tb else 1)
        multiply(Left(a.ravel(), rows, steps(k, 1)), columns, out[first:].ravel(), n, False)
        first += len(lefts)


def _gains(m: int, n: int, k: int) -> bool:
    return repays(m, n, k, LEAST) and min(m, n) <= THIN


def repays(m: int, n: int, k: int, least: Form) -> bool:
    """Whether a product of these sizes is as large as `least`, and the processor suits it."""
    rows, columns, terms, work = least
    return m * n * k >= work and m >= rows and n >= columns and k >= terms and registers.suffice()


def _strided(picks: Array, a: Array, b: Array, c: Array, form: Form) -> None:
    ta, tb, m, n, k, a_at, lda, b_at, ldb, adding, c_at, ldc = form
    left = Left(a[a_at:], steps(m, 1 if ta else lda), steps(k, lda if ta else 1), bool(ta))
    right = Right(b[b_at:], steps(k, 1 if tb else ldb), n, ldb if tb else 1)
    multiply(left, right, c[c_at:], ldc, bool(adding), picks)


def multiply(a: Left, b: Right, c: Array, lead: int, adding: bool, picks: Array = ALONE) -> None:
    """Row i of the product goes to `c[i * lead:]`. b says how many terms it has: at least 1.

    With several `picks`, each flat array holds whole matrices, one after another.
    """
    width, terms = ROW_BYTES // c.itemsize, len(b.terms)
    most_panels, most_each, most_in_all = BLOCK
    count = min(most_panels, math.ceil(b.columns / width))
    depth = even_length(terms, min(most_each, most_in_all // count))
    panels = aligned((count + _STRIP, depth, width), c.dtype)
    _by_panels(picks, *a, *b, c, lead, adding, panels, *_strip_offsets(depth, width))


@lru_cache(maxsize=256)
def _strip_offsets(depth: int, width: int) -> tuple[Array, Array]:
    """The `rows` and `terms` of the part of a transposed a that has been copied into panels."""
    rows = np.add.outer(steps(_STRIP, depth * width), steps(width, 1)).ravel()
    return frozen(rows[: len(rows) - len(rows) % ROWS]), steps(depth, width)


def even_length(size: int, most: int) -> int:
    """The length of nearly equal parts of `size`, as few as have at most `most` each, or 1."""
    return math.ceil(size / math.ceil(size / max(most, 1)))


@lru_cache(maxsize=256)
def steps(count: int, step: int) -> Array:
    """The offsets of so many things that lie `step` apart."""
    return frozen(np.arange(count) * step)


@helper
def _pack(panels: Array, b: Array, terms: Array, sizes: Form) -> None:
    depth, columns, deepest, width = sizes
    for term in range(depth):
        ahead = terms[min(term + 3, depth - 1)] - terms[term]
        for j in range(0, columns, width):
            row = at(panels, j * deepest + term * width)
            registers.copy_row(row, at(b, terms[term] + j), min(width, columns - j), ahead)


@helper
def _fetch(a: Array, rows: Array, terms: Array, sizes: Form) -> None:
    """Fetch some rows of a into the cache ahead of need, which gains a fifth on thin products."""
    first, stop, step, depth, line = sizes
    for row in range(first, stop, step):
        for term in range(0, depth, line):
            registers.fetch(at(a, rows[row] + terms[term]))


@helper
def _pace(terms: Array) -> int:
    """How far apart the terms lie, on average."""
    distance: int = terms[len(terms) - 1] - terms[0]
    return distance // max(len(terms) - 1, 1)


@kernel
def _by_panels(
    picks: Array,
    lefts: Array,
    rows: Array,
    a_terms: Array,
    transposed: bool,
    rights: Array,
    b_terms: Array,
    n: int,
    step: int,
    results: Array,
    lead: int,
    adding: bool,
    panels: Array,
    strip_rows: Array,
    strip_terms: Array,
) -> None:
    """The last panels are for some rows of a `transposed` a, whose terms would evict each other.

    A copy into a panel would wait for memory. So each block of registers fetches a cache line from
    every term of what is copied next, which gains up to a fifth on thin products.
    """
    count, deepest, width = len(panels) - _STRIP, panels.shape[1], panels.shape[2]
    strip, group, m = at(panels, count * deepest * width), len(strip_rows), len(rows)
    line, a_pace, b_pace = _LINE_BYTES // panels.itemsize, _pace(a_terms), _pace(b_terms)
    blocks = (n - 1) // (count * width) + 1
    for task in range(len(picks) * blocks):
        turn, start = task // blocks, task % blocks * count * width
        a, c = at(lefts, picks[turn, 0] * m * len(b_terms)), at(results, turn * m * n)
        b, stop = at(rights, picks[turn, 1] * len(b_terms) * n), min(n, start + count * width)
        for first in range(0, len(b_terms), deepest):
            depth, begun = min(deepest, len(b_terms) - first), int(adding or first > 0)
            following = (first + depth) % len(b_terms)
            # What has yet to be fetched of the first term that is copied next.
            a_next = a_stop = b_next = b_stop = 0
            if step == 1:
                packed = depth, stop - start, deepest, width
                _pack(at(panels, 0), at(b, start), at(b_terms, first), packed)
                b_next = b_terms[following] + (start if following else stop)
                b_stop = b_terms[following] + (stop if following else min(n, 2 * stop - start))
            else:
                for j in range(start, stop, width):
                    panel, source = at(panels, (j - start) * deepest), at(b, j * step + first)
                    registers.transpose(panel, width, source, step, min(width, stop - j), depth)
            for i in range(0, m, ROWS):
                left, starts, terms = at(a, 0), at(rows, i), at(a_terms, first)
                if transposed:
                    if i % group == 0:
                        _pack(strip, at(a, i), terms, (depth, min(group, m - i), deepest, width))
                        a_next = terms[0] + i + group if i + group < m else a_terms[following]
                        a_stop = a_next + group + line
                    left, starts, terms = strip, at(strip_rows, i % group), at(strip_terms, 0)
                for j in range(start, stop, width):
                    if not transposed:  # each block takes its share of the next rows
                        share = i + ROWS + (j - start) // width, min(m, i + 2 * ROWS), count
                        _fetch(a, rows, terms, (*share, depth, line))
                    panel, result = at(panels, (j - start) * deepest), at(c, i * lead + j)
                    coming, pace = panel, 0
                    if a_next < a_stop:
                        coming, pace, a_next = at(a, a_next), a_pace, a_next + line
                    elif b_next < b_stop and m - i <= _LAST_ROWS:
                        coming, pace, b_next = at(b, b_next), b_pace, b_next + line
                    sizes = min(ROWS, m - i), min(width, stop - j), depth, lead, begun, pace
                    registers.multiply(left, starts, terms, panel, result, coming, sizes)
