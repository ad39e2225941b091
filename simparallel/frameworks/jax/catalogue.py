"""A table of `jax.numpy`, `lax` and indexing expressions. `$t0` is the array that they work on.

An entry may draw an invalid call, which is then drawn again. It must not draw one whose result JAX
leaves open, such as a `set` with repeated indices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from simparallel.frameworks import values
from simparallel.frameworks.case import Step
from simparallel.frameworks.drawing import Invalid
from simparallel.frameworks.jax.arguments import Arguments
from simparallel.frameworks.samples import Sample
from simparallel.host.types import Array
from simparallel.testing.cases.draws import Source

Entry = Callable[[Arguments], str]


def _reduction(name: str, a: Arguments) -> str:
    return f"jnp.{name}($t0, axis={a.pick(a.axes(), None)}, keepdims={a.flag()})"


def _along_axis(name: str, a: Arguments) -> str:
    return f"{name}($t0, axis={a.axis})"


def _cumulative(name: str, a: Arguments) -> str:
    return f"lax.{name}($t0, axis={a.axis}, reverse={a.flag()})"


def _update(method: str, a: Arguments) -> str:
    """By an array of indices along one axis."""
    unique = method in ("set", "multiply")
    count = a.between(1, a.n) if unique else a.size()
    beyond = a.pick(0, 0, 2)
    index = a.index((count,), 0, a.n + beyond, unique=unique)
    options = ', mode="drop"' if beyond else ""
    if unique:
        options += ", unique_indices=True" if method == "multiply" or a.flag() else ""
    return f"$t0.at[{a.lead}{index}].{method}({a.like(a.along(count))}{options})"


def _points(a: Arguments, count: int) -> str:
    return ", ".join(a.index((count,), 0, size) for size in a.shape)


def _point_update(a: Arguments) -> str:
    count = a.size()
    return f"$t0.at[{_points(a, count)}].{a.pick('add', 'max', 'min')}({a.like((count,))})"


def _segments(kind: str, a: Arguments) -> str:
    count = a.between(1, 4)
    found = f"jax.ops.segment_{kind}($t0, {a.index(a.shape[:1], 0, count)}, {count})"
    return found if kind in ("sum", "prod") else f"jnp.clip({found}, -99, 99)"


def _window(initial: str, combine: str, a: Arguments) -> str:
    dilations = f", {a.each(1, 2)}, {a.each(1, 2)}" if a.draw.one_in(3) else ""
    padding = a.pick("'VALID'", "'SAME'", a.pairs(0, 2))
    window = f"{a.each(1, 3)}, {a.each(1, 3)}, {padding}{dilations}"
    return f"lax.reduce_window($t0, {initial}, lax.{combine}, {window})"


def _convolution(a: Arguments) -> str:
    """The array's first two dimensions are batch and channel, as far as it has them."""
    added = a.between(max(3 - a.ndim, 0), min(max(4 - a.ndim, 0), 2))
    _, channels, *space = (1,) * added + a.shape
    groups = a.pick(1, 1, channels)
    kernel = a.like(
        (groups * a.between(1, 3), channels // groups, *[a.between(1, 4) for _ in space])
    )

    def each(*options: int) -> tuple[int, ...]:
        return tuple(a.pick(*options) for _ in space)

    padding = list(zip(each(0, 1, 2, 3, -1), each(0, 1, 2, 3, -1)))
    return (
        f"lax.conv_general_dilated($t0[{'None, ' * added}...], {kernel}, {each(1, 1, 2, 3)}, "
        f"{padding}, {each(1, 1, 2)}, {each(1, 1, 2)}, feature_group_count={groups})"
    )


def _lax_pad(a: Arguments) -> str:
    widths = [(a.between(-2, 3), a.between(-2, 3), a.pick(0, 0, 1, 2)) for _ in a.shape]
    return f"lax.pad($t0, {a.like(())}, {widths})"


def _einsum(a: Arguments) -> str:
    left = "abcdefgh"[: a.ndim]
    sizes = dict(zip(left, a.shape)) | {"z": a.size()}
    right = "".join(left[dim] for dim in a.order() if dim == a.axis or a.flag()) + "z"
    kept = "".join(letter for letter in sizes if a.flag())
    return f'jnp.einsum("{left},{right}->{kept}", $t0, {a.like([sizes[x] for x in right])})'


_ELEMENTWISE = ("jnp.tanh", "jnp.abs", "jnp.square", "jnp.negative", "jax.nn.relu", "jnp.exp")
_BINARY = ("add", "multiply", "maximum", "subtract", "divide")
_REDUCTIONS = ("sum", "mean", "max", "min", "prod", "var", "median", "any", "all")
_ALONG_AXIS = (
    "jnp.argmax jnp.argmin jnp.sort jnp.argsort jnp.flip jnp.cumsum jnp.diff jnp.gradient "
    "jnp.linalg.norm jax.nn.softmax jax.nn.logsumexp jax.nn.standardize"
)
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")

# Operators that move data between shards in ways of their own. They are drawn more often.
_MOVING: dict[str, Entry] = {
    **{f"at.{name}": partial(_update, name) for name in ("set", "add", "multiply", "min", "max")},
    "at.points": _point_update,
    "at.slice": lambda a: f"$t0.at[{a.slices()}].{a.pick('set', 'add', 'max')}({a.like(())})",
    "index": lambda a: f"$t0[{a.lead}{a.index(a.pick((a.size(),), (2, a.size())), -a.n, a.n)}]",
    "index.points": lambda a: f"$t0[{_points(a, a.size())}]",
    "index.slice": lambda a: f"$t0[{a.slices()}]",
    "take": lambda a: (
        f"jnp.take($t0, {a.index((a.size(),), -2, a.n + 2)}, {a.axis}, "
        f"mode={a.pick('clip', 'wrap', 'fill')!r}, fill_value=7)"
    ),
    "take_along_axis": lambda a: (
        f"jnp.take_along_axis($t0, {a.index(a.along(a.size()), 0, a.n)}, {a.axis})"
    ),
    "put_along_axis": lambda a: (
        f"jnp.put_along_axis($t0, {a.index(a.along(1), 0, a.n)}, {a.like(a.along(1))}, "
        f"{a.axis}, inplace=False)"
    ),
    "dynamic_slice": lambda a: f"lax.dynamic_slice($t0, {a.starts()}, {a.part()})",
    "dynamic_update_slice": lambda a: (
        f"lax.dynamic_update_slice($t0, {a.like(a.part())}, {a.starts()})"
    ),
    "static_update_slice": lambda a: (
        f"lax.dynamic_update_slice($t0, {a.like(a.part())}, {a.each(0, 4)})"
    ),
    "pad": lambda a: f"jnp.pad($t0, {a.pairs(0, 4)}, {a.pick(*_PAD_MODES)!r})",
    "lax.pad": _lax_pad,
    "reshape": lambda a: f"$t0.reshape({a.factors()})",
    "roll": lambda a: (
        f"jnp.roll($t0, {a.pick(a.between(-7, 7), a.index((), -7, 7))}, {a.pick(a.axis, None)})"
    ),
    "concatenate": lambda a: (
        f"jnp.concatenate([$t0, {a.like(a.along(a.size()))}{a.pick('', ', $t0')}], {a.axis})"
    ),
    "window_sum": partial(_window, "0.0", "add"),
    "window_max": lambda a: f"jnp.maximum({_window('-np.inf', 'max', a)}, -99)",
    "convolution": _convolution,
    "einsum": _einsum,
    "top_k": lambda a: f"lax.top_k($t0, {a.between(1, a.shape[-1])})",
}
_OTHERS: dict[str, Entry] = {
    **{name: partial(_reduction, name) for name in _REDUCTIONS},
    **{name.rpartition(".")[2]: partial(_along_axis, name) for name in _ALONG_AXIS.split()},
    **{
        name: partial(_cumulative, name) for name in ("cummax", "cummin", "cumprod", "cumlogsumexp")
    },
    **{f"segment_{name}": partial(_segments, name) for name in ("sum", "prod", "max", "min")},
    "elementwise": lambda a: f"{a.pick(*_ELEMENTWISE)}($t0)",
    "binary": lambda a: (
        f"jnp.{a.pick(*_BINARY)}($t0, {a.like(a.pick(a.shape, a.along(1), a.shape[1:]))})"
    ),
    "where": lambda a: f"jnp.where({a.mask()}, $t0, {a.like()})",
    "masked_sum": lambda a: f"jnp.sum($t0, {a.axes()}, where={a.mask()})",
    "reduce": lambda a: f"lax.reduce($t0, np.array(1, $t0.dtype), lambda a, b: a * b, {a.axes()})",
    "astype": lambda a: f"$t0.astype(jnp.{a.pick('float32', 'int32', 'bool')})",
    "transpose": lambda a: f"$t0.transpose({a.order()})",
    "broadcast_to": lambda a: f"jnp.broadcast_to($t0, {(a.size(), *a.shape)})",
    "tile": lambda a: f"jnp.tile($t0, {a.each(1, 3)})",
    "repeat": lambda a: f"jnp.repeat($t0, {a.between(2, 3)}, {a.axis})",
    "stack": lambda a: f"jnp.stack([$t0, {a.like()}], {a.between(0, a.ndim)})",
    "split": lambda a: f"jnp.split($t0, [{a.between(0, a.n)}], {a.axis})",
    "insert": lambda a: f"jnp.insert($t0, {a.between(0, a.n)}, {a.like(())}, {a.axis})",
    "delete": lambda a: f"jnp.delete($t0, {a.between(0, a.n - 1)}, {a.axis})",
    "rot90": lambda a: f"jnp.rot90($t0, {a.between(1, 3)})",
    "tril": lambda a: f"jnp.{a.pick('tril', 'triu')}($t0, {a.between(-2, 2)})",
    "diagonal": lambda a: f"jnp.{a.pick('diagonal', 'trace')}($t0, {a.between(-2, 2)})",
    "diag": lambda a: f"jnp.diag($t0, {a.between(-2, 2)})",
    "matmul": lambda a: f"$t0 @ {a.like((a.shape[-1], a.size()))}",
    "gram": lambda a: "$t0 @ $t0.mT",
    "kron": lambda a: f"jnp.kron($t0, {a.like(a.each(1, 3))})",
    "convolve": lambda a: (
        f"jnp.convolve($t0, {a.like((a.size(),))}, {a.pick('full', 'same', 'valid')!r})"
    ),
    "fft": lambda a: (
        f"jnp.fft.{a.pick('fft', 'ifft', 'rfft')}($t0, axis={a.axis}).{a.pick('real', 'imag')}"
    ),
    "solve_triangular": lambda a: (
        f"jax.scipy.linalg.solve_triangular({a.like(a.shape[:1] * 2)} / 8, $t0, unit_diagonal=True)"
    ),
    "cholesky": lambda a: f"jnp.linalg.cholesky($t0 @ $t0.mT + jnp.eye({a.shape[-2:][0]}))",
    "sort_key_val": lambda a: f"lax.sort_key_val($t0, {a.like()}, {a.axis})",
    "partition": lambda a: f"jnp.partition($t0, {a.between(0, a.n - 1)}, {a.axis})",
    "searchsorted": lambda a: (
        f"jnp.searchsorted({a.ascending()}, $t0, method={a.pick('scan', 'sort', 'compare_all')!r})"
    ),
    "interp": lambda a: f"jnp.interp($t0, {(points := a.ascending())}, jnp.sin({points}))",
    "nonzero": lambda a: f"jnp.nonzero($t0 > 0, size={a.size()})",
    "unique": lambda a: f"jnp.unique($t0, size={a.size()})",
    "bincount": lambda a: f"jnp.bincount({a.index(a.shape, 0, 5)}, $t0, length={a.between(3, 6)})",
    "one_hot": lambda a: f"$t0[..., None] * jax.nn.one_hot({a.index(a.shape, 0, 4)}, {a.size()})",
    "resize": lambda a: (
        f"jax.image.resize($t0, {a.along(a.size())}, {a.pick('nearest', 'linear')!r})"
    ),
    "scan": lambda a: f"lax.scan(lambda c, v: (c / 2 + v, c * v), $t0[0], $t0, reverse={a.flag()})",
    "associative_scan": lambda a: f"lax.associative_scan(jnp.add, $t0, axis={a.axis})",
    "fori_loop": lambda a: "lax.fori_loop(1, len($t0), lambda i, v: v.at[i].add(v[i - 1]), $t0)",
    "cond": lambda a: f"lax.cond({a.like((), bool)}, jnp.flip, jnp.negative, $t0)",
    "vmap_slice": lambda a: (
        f"jax.vmap(lambda i: lax.dynamic_slice_in_dim($t0, i, {a.between(1, a.n)}, {a.axis}))"
        f"({a.index((a.size(),), 0, a.n)})"
    ),
}
_TABLE = _MOVING | _OTHERS


@functools.cache
def names() -> Sequence[str]:
    return [*_TABLE, *_MOVING, *_MOVING]


def step(draw: Source, name: str, value: Array | None, dtype: Any) -> tuple[Array, Step]:
    if value is None:
        shape = tuple(draw.choice(values.SIZES) for _ in range(draw.choice([1, 1, 2, 2, 2, 3])))
        value = values.distinct(draw, shape, dtype)
    if not value.ndim:
        raise Invalid(name)
    arguments = Arguments(draw, value.shape, dtype)
    call = _TABLE[name](arguments)
    return Sample(call, (value, *arguments.arrays)).step(name)
