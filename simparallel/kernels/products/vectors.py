"""LLVM's vector instructions, for intrinsics to emit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

# What Numba compiles for. It keeps each set's kernels apart in its cache.
FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
# The size of a register, in AVX-512 or else in AVX2.
BYTES = 64 if "+avx512f" in FEATURES else 32
_INDEX = ir.IntType(32)


class Vectors:
    """Emits operations on vectors of `lanes` numbers, which need not be aligned."""

    def __init__(self, context: Any, builder: Any, dtype: Any, lanes: int = 0) -> None:
        """Unless `lanes` is given, a vector has BYTES."""
        self.builder, self.size = builder, dtype.bitwidth // 8
        self.lanes = lanes = lanes or BYTES // self.size
        self.type = ir.VectorType(context.get_data_type(dtype), lanes)
        self.zero, self.name = ir.Constant(self.type, None), f"v{lanes}f{dtype.bitwidth}"

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        prototype = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, prototype, f"llvm.{name}")
        return self.builder.call(function, arguments)

    def load(self, start: Any, mask: Any = None) -> Any:
        place = self.builder.bitcast(start, self.type.as_pointer())
        if mask is None:
            return self.builder.load(place, align=self.size)
        name = f"masked.load.{self.name}.p0"
        return self.call(name, self.type, place, _INDEX(self.size), mask, self.zero)

    def store(self, vector: Any, start: Any, mask: Any = None) -> None:
        place = self.builder.bitcast(start, self.type.as_pointer())
        if mask is None:
            self.builder.store(vector, place, align=self.size)
        else:
            name = f"masked.store.{self.name}.p0"
            self.call(name, ir.VoidType(), vector, place, _INDEX(self.size), mask)

    def prefetch(self, start: Any) -> None:
        """Into the core's second cache. It cannot fault."""
        place = self.builder.bitcast(start, cgutils.voidptr_t)
        self.call("prefetch.p0", ir.VoidType(), place, _INDEX(0), _INDEX(2), _INDEX(1))

    def first(self, count: Any) -> Any:
        """The mask of the first `count` lanes. Only floats are loaded and stored through one."""
        limit = self.spread(self.builder.trunc(count, _INDEX))
        return self.builder.icmp_signed("<", self._indices(range(self.lanes)), limit)

    def pick(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, self._indices(lanes))

    def spread(self, number: Any) -> Any:
        empty = ir.Constant(ir.VectorType(number.type, self.lanes), None)
        first = self.builder.insert_element(empty, number, _INDEX(0))
        return self.pick(first, empty, [0] * self.lanes)

    def _indices(self, lanes: Sequence[int]) -> Any:
        return ir.Constant(ir.VectorType(_INDEX, self.lanes), list(lanes))
