"""Matrix products, through SciPy's BLAS."""

from __future__ import annotations

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import get_cython_function_address, intrinsic

from simparallel.kernels.jit import Array, helper, kernel

# Cached kernels refer to gemm by name, because its address changes with every process.
for _name in ("sgemm", "dgemm"):
    _address = get_cython_function_address("scipy.linalg.cython_blas", _name)
    binding.add_symbol(f"simparallel_{_name}", _address)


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
            array = context.make_array(signature.args[index])(context, builder, arguments[index])
            return builder.bitcast(array.data, cgutils.voidptr_t)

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
    if k == 0:
        if beta == 0:
            for row in range(m):
                for column in range(n):
                    c[row * ldc + column] = 0
        return
    flags = (84 if tb else 78, 84 if ta else 78)  # "T" or "N"
    _fortran_gemm(flags, (n, m, k, ldb, lda, ldc), b, a, beta, c)


@kernel
def matmul(a: Array, b: Array, out: Array, ta: bool, tb: bool) -> None:
    m, n = out.shape
    k = a.shape[0] if ta else a.shape[1]
    gemm(ta, tb, m, n, k, a.ravel(), a.shape[1], b.ravel(), b.shape[1], 0.0, out.ravel(), n)
