"""Small blocks of a matrix product, a copy and a transposition, held in vector registers.

LLVM would not keep a whole block in registers by itself, so these emit its vector instructions.
Each has a twin of plain loops, which runs when indices are checked, and sums in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba.core import cgutils, config, types
from numba.extending import intrinsic

from simparallel.host.types import Array
from simparallel.kernels.jit import CHECKED, at, helper
from simparallel.kernels.products.vectors import BYTES, FEATURES, Vectors

# A block of a product has this many rows, of this many vectors. With its factors that takes 29 of
# AVX-512's 32 registers, or 15 of AVX2's 16.
ROWS, _VECTORS = 6, 4 if BYTES == 64 else 2
ROW_BYTES = _VECTORS * BYTES
# The side of a block that is transposed.
_SIDE = 8
# Where each vector starts in its row, and its mask if it may pass the row's end.
Columns = list[tuple[Any, Any]]


def suffice() -> bool:
    """Whether the processor has such registers. On any other the code is right, but slow."""
    return "+avx2" in FEATURES and "+fma" in FEATURES and not config.DISABLE_JIT


def _across(vectors: Vectors, wide: Any, emit: Callable[[Columns], None], most: int = 1) -> None:
    """Cover a row: `emit` all its vectors if it is full, else up to `most` of them at a time."""
    builder, index, lanes = vectors.builder, wide.type, vectors.lanes
    with builder.if_else(builder.icmp_signed("==", wide, index(_VECTORS * lanes))) as cases:
        with cases[0]:
            emit([(index(v * lanes), None) for v in range(_VECTORS)])
        step = index(most * lanes)
        with cases[1], cgutils.for_range_slice(builder, index(0), wide, step) as (first, _):
            rest, done = builder.sub(wide, first), builder.append_basic_block("covered")
            for count in range(most, 0, -1):
                with builder.if_then(builder.icmp_signed(">", rest, index((count - 1) * lanes))):
                    *whole, last = [builder.add(first, index(v * lanes)) for v in range(count)]
                    mask = vectors.first(builder.sub(wide, last))
                    emit([*[(j, None) for j in whole], (last, mask)])
                    builder.branch(done)
            builder.branch(done)
            builder.position_at_end(done)


@intrinsic
def _multiply(
    typing: Any, a: Any, rows: Any, terms: Any, b: Any, c: Any, coming: Any, sizes: Any
) -> tuple[Any, Any] | None:
    if not (a == b == c and isinstance(c, types.CPointer)):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, row_table, left_table, right, result, ahead, numbers = arguments
        tall, wide, depth, lead, adding, pace = cgutils.unpack_tuple(builder, numbers)
        vectors = Vectors(context, builder, c.dtype)
        index, lanes = tall.type, vectors.lanes

        def move(start: Any, offset: Any) -> Any:
            return builder.gep(start, [offset])

        # Rows that are lacking repeat row 0, and are not stored.
        present = [builder.icmp_signed("<", index(i), tall) for i in range(ROWS)]
        numbered = [builder.select(there, index(i), index(0)) for i, there in enumerate(present)]
        starts = [move(left, builder.load(move(row_table, i))) for i in numbered]
        ends = [move(result, builder.mul(i, lead)) for i in numbered]

        def block(columns: Columns) -> None:
            zero = vectors.zero
            sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in ends]
            for place in [move(end, j) for end in ends for j, _ in columns]:
                vectors.prefetch(place)
            with cgutils.for_range(builder, depth) as term:
                vectors.prefetch(move(ahead, builder.mul(term.index, pace)))
                line = move(right, builder.mul(term.index, index(_VECTORS * lanes)))
                loaded = [vectors.load(move(line, j), mask) for j, mask in columns]
                offset = builder.load(move(left_table, term.index))
                for start, row in zip(starts, sums):
                    factor = vectors.spread(builder.load(move(start, offset)))
                    for vector, total in zip(loaded, row):
                        operands = factor, vector, builder.load(total)
                        found = vectors.call(f"fmuladd.{vectors.name}", vectors.type, *operands)
                        builder.store(found, total)
            for there, end, row in zip(present, ends, sums):
                with builder.if_then(there):
                    with builder.if_then(builder.icmp_signed("!=", adding, index(0))):
                        for (j, mask), total in zip(columns, row):
                            held = vectors.load(move(end, j), mask)
                            builder.store(builder.fadd(builder.load(total), held), total)
                    for (j, mask), total in zip(columns, row):
                        vectors.store(builder.load(total), move(end, j), mask)

        _across(vectors, wide, block, _VECTORS - 1)
        return context.get_dummy_value()

    return types.void(a, rows, terms, b, c, c, types.UniTuple(types.intp, 6)), generate


def _multiply_by_index(
    a: Array, rows: Array, terms: Array, b: Array, c: Array, coming: Array, sizes: Any
) -> None:
    tall, wide, depth, lead, adding, _ = sizes
    for i in range(tall):
        for j in range(wide):
            total = c[i * lead + j] if adding else 0.0
            for k in range(depth):
                total += at(a, rows[i] + terms[k])[0] * b[k * ROW_BYTES // b.itemsize + j]
            c[i * lead + j] = total


# multiply(a, rows, terms, panel, c, coming, (tall, wide, depth, lead, adding, pace)), with operands
# from `at`: c[i * lead + j] becomes, or gains, the sum over k of a[rows[i] + terms[k]] times
# element j of the panel's row k. It takes 1 to ROWS rows of at most ROW_BYTES, and touches no other
# element. Each coming[k * pace] is fetched into the cache meanwhile, and need not exist.
multiply: Any = helper(_multiply_by_index) if CHECKED else _multiply


def _copying(emit: Callable[..., None], lanes: int = 0) -> Any:
    """An intrinsic of a target, a source and two integers, which `emit` takes after `Vectors`."""

    def typer(typing: Any, target: Any, source: Any, first: Any, second: Any) -> Any:
        if target != source or not isinstance(target, types.CPointer):
            return None

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            emit(Vectors(context, builder, target.dtype, lanes), *arguments)
            return context.get_dummy_value()

        return types.void(target, source, types.intp, types.intp), generate

    return intrinsic(typer)


def _emit_row(vectors: Vectors, target: Any, source: Any, wide: Any, ahead: Any) -> None:
    move = vectors.builder.gep

    def copy(columns: Columns) -> None:
        for j, mask in columns:
            place = move(source, [j])
            vectors.prefetch(move(place, [ahead]))
            vectors.store(vectors.load(place, mask), move(target, [j]), mask)

    _across(vectors, wide, copy)


def _copy_row_by_index(target: Array, source: Array, wide: int, ahead: int) -> None:
    for j in range(wide):
        target[j] = source[j]


# copy_row(target, source, wide, ahead) copies at most ROW_BYTES. The elements that lie `ahead` of
# the source are fetched into the cache meanwhile.
copy_row: Any = helper(_copy_row_by_index) if CHECKED else _copying(_emit_row)


def _emit_square(
    vectors: Vectors, target: Any, source: Any, target_lead: Any, source_lead: Any
) -> None:
    builder, half = vectors.builder, _SIDE // 2

    def rows(start: Any, lead: Any) -> list[Any]:
        return [builder.gep(start, [builder.mul(lead, lead.type(i))]) for i in range(_SIDE)]

    held = [vectors.load(start) for start in rows(source, source_lead)]
    zipped = [lane + side for lane in range(_SIDE) for side in (0, _SIDE)]
    for _ in range(_SIDE.bit_length() - 1):
        held = [
            vectors.pick(held[i], held[i + half], lanes)
            for i in range(half)
            for lanes in (zipped[:_SIDE], zipped[_SIDE:])
        ]
    for vector, start in zip(held, rows(target, target_lead)):
        vectors.store(vector, start)


_transpose_square = _copying(_emit_square, _SIDE)


@helper
def transpose(
    target: Array, target_lead: int, source: Array, source_lead: int, rows: int, columns: int
) -> None:
    """So many rows and columns of `source`, from `at`, become the columns and rows of `target`."""
    if not CHECKED:  # noqa: SIM102  (Numba drops a branch only if its whole condition is constant)
        if min(rows, columns) >= _SIDE:
            for down in range(0, rows, _SIDE):
                for across in range(0, columns, _SIDE):
                    # The last squares overlap the ones before them.
                    i, j = min(down, rows - _SIDE), min(across, columns - _SIDE)
                    place, square = at(target, j * target_lead + i), at(source, i * source_lead + j)
                    _transpose_square(place, square, target_lead, source_lead)
            return
    for i in range(rows):
        for j in range(columns):
            target[j * target_lead + i] = source[i * source_lead + j]


@intrinsic
def _fetch(typing: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        Vectors(context, builder, place.dtype).prefetch(arguments[0])
        return context.get_dummy_value()

    return types.void(place), generate


# fetch(place) asks for a line of memory to be brought into the core's cache.
fetch: Any = helper(lambda place: None) if CHECKED else _fetch
