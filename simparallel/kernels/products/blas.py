"""Matrix products, through SciPy's BLAS."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from simparallel.host import scipy_blas
from simparallel.host.types import Array
from simparallel.kernels.jit import CHECKED, at, helper, kernel

_PLAIN, _TRANSPOSED = b"NT"
# BLAS takes its sizes as 32-bit integers.
MOST = 2**31 - 1

# Cached kernels refer to gemm by name, because its address changes with every process.
for _name in ("sgemm", "dgemm"):
    binding.add_symbol(f"simparallel_{_name}", scipy_blas.address(_name))


@intrinsic
def _fortran_gemm(
    typing: Any, flags: Any, sizes: Any, a: Any, b: Any, beta: Any, c: Any
) -> tuple[Any, Any] | None:
    """flags = (transa, transb); sizes = (m, n, k, lda, ldb, ldc). Column-major."""
    if not a.dtype == b.dtype == c.dtype or c.dtype not in (types.float32, types.float64):
        return None
    symbol = "simparallel_sgemm" if c.dtype == types.float32 else "simparallel_dgemm"

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def boxed(value: Any) -> Any:
            return builder.bitcast(cgutils.alloca_once_value(builder, value), cgutils.voidptr_t)

        def data(index: int) -> Any:
            kind, value = signature.args[index], arguments[index]
            if isinstance(kind, types.Array):
                value = context.make_array(kind)(context, builder, value).data
            return builder.bitcast(value, cgutils.voidptr_t)

        def narrowed(index: int, bits: int) -> list[Any]:
            values = cgutils.unpack_tuple(builder, arguments[index])
            return [boxed(builder.trunc(value, ir.IntType(bits))) for value in values]

        m, n, k, lda, ldb, ldc = narrowed(1, 32)
        one = boxed(context.get_constant(c.dtype, 1.0))
        scale = boxed(context.cast(builder, arguments[4], signature.args[4], c.dtype))
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * 13)
        function = cgutils.get_or_insert_function(builder.module, prototype, symbol)
        operands = [one, data(2), lda, data(3), ldb, scale, data(5), ldc]
        builder.call(function, [*narrowed(0, 8), m, n, k, *operands])
        return context.get_dummy_value()

    return types.void(flags, sizes, a, b, beta, c), generate


def _numpy_gemm(flags: Any, sizes: Any, a: Array, b: Array, beta: float, c: Array) -> None:
    def matrix(flat: Array, rows: int, columns: int, lead: int, flag: int = _PLAIN) -> Array:
        steps = (flat.itemsize, lead * flat.itemsize)
        steps = steps if flag == _PLAIN else steps[::-1]
        return np.lib.stride_tricks.as_strided(flat, (rows, columns), steps)

    m, n, k, lda, ldb, ldc = sizes
    out, found = (
        matrix(c, m, n, ldc),
        matrix(a, m, k, lda, flags[0]) @ matrix(b, k, n, ldb, flags[1]),
    )
    out[...] = out + found if beta else found


_gemm: Any = _numpy_gemm if numba.config.DISABLE_JIT else _fortran_gemm


@helper
def _require_room(flat: Array, rows: int, columns: int, lead: int) -> None:
    if lead < columns or (rows - 1) * lead + columns > flat.size:
        raise IndexError("a matrix is out of bounds")


@helper
def gemm(
    ta: bool,
    tb: bool,
    m: int,
    n: int,
    k: int,
    a: Array,
    lda: int,
    b: Array,
    ldb: int,
    beta: float,
    c: Array,
    ldc: int,
) -> None:
    """c = op(a) @ op(b) + beta * c, row-major, on flat arrays. beta is 0 or 1."""
    if m == 0 or n == 0:
        return
    if k == 0 or max(m, n, k, lda, ldb, ldc) > MOST:
        a_row, a_term = (1, lda) if ta else (lda, 1)
        b_term, b_column = (1, ldb) if tb else (ldb, 1)
        for row in range(m):
            for column in range(n):
                total = np.float64(c[row * ldc + column]) if beta else 0.0
                for term in range(k):
                    total += a[row * a_row + term * a_term] * b[term * b_term + column * b_column]
                c[row * ldc + column] = total
        return
    if CHECKED:
        _require_room(a, k if ta else m, m if ta else k, lda)
        _require_room(b, n if tb else k, k if tb else n, ldb)
        _require_room(c, m, n, ldc)
    flags = (_TRANSPOSED if tb else _PLAIN, _TRANSPOSED if ta else _PLAIN)
    _gemm(flags, (n, m, k, ldb, lda, ldc), b, a, beta, c)


@kernel
def matmul_in_turn(picks: Array, a: Array, b: Array, out: Array, ta: bool, tb: bool) -> None:
    turns, m, n = out.shape
    k, lda, ldb = a.shape[1] if ta else a.shape[2], a.shape[2], b.shape[2]
    for turn in range(turns):
        left, right = at(a, picks[turn, 0] * m * k), at(b, picks[turn, 1] * k * n)
        gemm(ta, tb, m, n, k, left, lda, right, ldb, 0.0, at(out, turn * m * n), n)


@kernel
def product(a: Array, b: Array, c: Array, form: tuple[int, ...]) -> None:
    """`gemm` on parts of flat arrays. In `form`, each matrix has an offset and a row length."""
    ta, tb, m, n, k, a_at, lda, b_at, ldb, beta, c_at, ldc = form
    gemm(
        ta != 0, tb != 0, m, n, k, at(a, a_at), lda, at(b, b_at), ldb, 1.0 * beta, at(c, c_at), ldc
    )
