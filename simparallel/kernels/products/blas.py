"""Matrix products, through SciPy's BLAS."""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.lib.stride_tricks import as_strided

from simparallel.host import scipy_blas
from simparallel.host.types import Array
from simparallel.kernels.jit import CHECKED, at, helper, kernel

# c = op(a) @ op(b), row-major: (ta, tb, m, n, k, a's offset, its row length, b's offset, its row
# length, whether to add to c, c's offset, its row length).
Form = tuple[int, ...]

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


@helper
def _require_room(flat: Array, rows: int, columns: int, lead: int) -> None:
    if lead < columns or (rows - 1) * lead + columns > flat.size:
        raise IndexError("a matrix is out of bounds")


@kernel
def _by_blas(picks: Array, a: Array, b: Array, c: Array, form: Form) -> None:
    ta, tb, m, n, k, a_at, lda, b_at, ldb, adding, c_at, ldc = form
    # Column-major BLAS sees each matrix transposed, so the factors change places.
    flags = (_TRANSPOSED if tb else _PLAIN, _TRANSPOSED if ta else _PLAIN)
    for turn in range(len(picks)):
        left = at(a, a_at + picks[turn, 0] * m * k)
        right = at(b, b_at + picks[turn, 1] * k * n)
        out = at(c, c_at + turn * m * n)
        if CHECKED:
            _require_room(left, k if ta else m, m if ta else k, lda)
            _require_room(right, n if tb else k, k if tb else n, ldb)
            _require_room(out, m, n, ldc)
        _fortran_gemm(flags, (n, m, k, ldb, lda, ldc), right, left, adding, out)


def _by_numpy(picks: Array, a: Array, b: Array, c: Array, form: Form) -> None:
    def matrix(flat: Array, rows: int, columns: int, lead: int, transposed: int = 0) -> Array:
        steps = (lead * flat.itemsize, flat.itemsize)
        return as_strided(flat, (rows, columns), steps[::-1] if transposed else steps)

    ta, tb, m, n, k, a_at, lda, b_at, ldb, adding, c_at, ldc = form
    for turn, (left, right, *_) in enumerate(picks.tolist()):
        first = matrix(a[a_at + left * m * k :], m, k, lda, ta)
        found = first @ matrix(b[b_at + right * k * n :], k, n, ldb, tb)
        out = matrix(c[c_at + turn * m * n :], m, n, ldc)
        out[...] = out + found if adding else found


def products(picks: Array, a: Array, b: Array, c: Array, form: Form) -> None:
    """One product for each turn, on flat arrays that hold a matrix for each row of `picks`."""
    fits = form[2] * form[3] * form[4] > 0 and max(form) <= MOST  # BLAS takes no empty matrix
    (_by_blas if fits and not numba.config.DISABLE_JIT else _by_numpy)(picks, a, b, c, form)
