"""A function of numbers, compiled into a loop over one stretch of neighbouring elements.

Nothing else is compiled for each function and dtype, because there are hundreds of them. The walks
that call them are compiled once, see only bytes, and reach a loop through its address.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from simparallel.host.types import Array
from simparallel.kernels import compiler, stored, vectorised  # noqa: F401  (scalars may call it)
from simparallel.kernels.compiler import CHECKED, EXACT
from simparallel.kernels.jit import helper, kernel

# A loop takes a count, three inputs and the output. Inputs that its scalar lacks are not read.
_INPUTS = 3
_BYTES = numba.types.CPointer(numba.uint8)
_SIGNATURE = numba.void(numba.intp, *[_BYTES] * (_INPUTS + 1))
_EACH: Any = None  # bound by `_address`
# The compiled loops, whose addresses must stay valid.
_kept: list[Any] = []


@cache
def loop(scalar: Callable[..., Any], *dtypes: np.dtype[Any]) -> Any:
    """What `run` takes, for the dtypes of the inputs and then of the output.

    It holds the loop's address, and each operand's bytes per element: 0 for an input that it lacks.
    """
    *inputs, output = [dtype.itemsize for dtype in dtypes]
    sizes = [*inputs, *[0] * (_INPUTS - len(inputs)), output]
    if numba.config.DISABLE_JIT:
        return [(scalar, dtypes), *sizes]
    return np.array([_address(scalar, dtypes), *sizes], np.int64)


def _stretch(count: int, a: Any, b: Any, c: Any, out: Any) -> None:
    _EACH(count, a, b, c, out)


def _address(scalar: Callable[..., Any], dtypes: tuple[np.dtype[Any], ...]) -> int:
    function = types.FunctionType(_stretch.__code__, {**globals(), "_EACH": _each(scalar, dtypes)})
    # The scalar's code is part of the cached name, so editing it never leaves a stale loop.
    name = stored.digest(stored.description(scalar), [dtype.name for dtype in dtypes])
    function.__name__ = function.__qualname__ = f"stretch_{name}"
    dispatcher = kernel(function, no_cpython_wrapper=True)
    dispatcher.compile(_SIGNATURE)
    _kept.append(code := dispatcher.overloads[_SIGNATURE.args])
    address: int = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
    return address


def _each(scalar: Callable[..., Any], dtypes: tuple[np.dtype[Any], ...]) -> Any:
    *taken, given = kinds = [numba.from_dtype(dtype) for dtype in dtypes]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code = compiler.lowered(scalar, tuple(taken), EXACT)
        count, *starts = arguments
        # The output may be one of the inputs, but no element depends on its neighbours.
        for argument in builder.function.args[-len(starts) :]:
            argument.add_attribute("noalias")
        with cgutils.for_range(builder, count) as element:
            *sources, target = [
                builder.gep(
                    builder.bitcast(start, context.get_data_type(kind).as_pointer()),
                    [element.index],
                )
                for start, kind in zip([*starts[: len(taken)], starts[-1]], kinds)
            ]
            numbers = [context.unpack_value(builder, *pair, 1) for pair in zip(taken, sources)]
            found = compiler.call(context, builder, code, numbers)
            result = context.cast(builder, found, code.signature.return_type, given)
            context.pack_value(builder, given, result, target, 1)
        return context.get_dummy_value()

    return intrinsic(lambda typing, count, a, b, c, out: (_SIGNATURE, generate))


@intrinsic
def _jump(typing: Any, loop: Any, count: Any, a: Any, b: Any, c: Any, out: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, *operands = arguments
        address = builder.load(context.make_array(loop)(context, builder, table).data)
        prototype = context.call_conv.get_function_type(numba.void, _SIGNATURE.args)
        function = builder.inttoptr(address, ir.PointerType(prototype))
        context.call_conv.call_function(builder, function, numba.void, _SIGNATURE.args, operands)
        return context.get_dummy_value()

    return numba.void(loop, *_SIGNATURE.args), generate


@intrinsic
def _first(typing: Any, data: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(data)(context, builder, arguments[0]).data

    return _BYTES(data), generate


def _checked(loop: Array, count: int, a: Array, b: Array, c: Array, out: Array) -> None:
    room = min(a.size - count * loop[1], b.size - count * loop[2], c.size - count * loop[3])
    if min(room, out.size - count * loop[4]) < 0:
        raise IndexError("a stretch is out of bounds")
    _jump(loop, count, _first(a), _first(b), _first(c), _first(out))


def _interpreted(loop: Any, count: int, a: Array, b: Array, c: Array, out: Array) -> None:
    scalar, (*taken, given) = loop[0]
    inputs = [np.frombuffer(data, dtype, count) for data, dtype in zip((a, b, c), taken)]
    results = np.frombuffer(out, given, count)
    for i in range(count):
        results[i] = np.asarray(scalar(*[x[i] for x in inputs])).astype(given)


# run(loop, count, a, b, c, out), with bytes from `at`. The output may be one of the inputs.
run: Any = _interpreted if numba.config.DISABLE_JIT else helper(_checked) if CHECKED else _jump
