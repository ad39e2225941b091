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
from simparallel.host.types import Array, Shape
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
    unique = method in ("set", "multiply", "divide")
    counts = (a.between(1, a.n),) if unique else (*a.pick((), (), (), (2,)), a.size())
    beyond = a.pick(0, 0, 2)
    index = a.index(counts, 0 if unique else a.pick(0, 0, -a.n), a.n + beyond, unique=unique)
    options = f", mode={'drop' if unique else a.pick('drop', 'clip')!r}" if beyond else ""
    if unique and (method != "set" or a.flag()):
        options += ", unique_indices=True"
    update = a.like(() if a.draw.one_in(6) else a.along(*counts))
    return f"$t0.at[{a.lead}{index}].{method}({update}{options})"


def _gather(a: Arguments) -> str:
    """Of windows that start at drawn places along some axes."""
    axes = a.axes()
    numbers = f"lax.GatherDimensionNumbers({tuple(range(1, a.ndim + 1))}, (), {axes})"
    starts = a.index((a.size(), len(axes)), 0, a.n + 1)
    return f"lax.gather($t0, {starts}, {numbers}, {a.part()}, mode='clip')"


def _scatter(a: Arguments) -> str:
    axes, count = a.axes(), a.size()
    numbers = f"lax.ScatterDimensionNumbers({tuple(range(1, a.ndim + 1))}, (), {axes})"
    operands = f"{a.index((count, len(axes)), 0, a.n)}, {a.like((count, *a.part()))}"
    mode = a.pick("clip", "drop")
    return f"lax.scatter_{a.pick(*_COMBINING)}($t0, {operands}, {numbers}, mode={mode!r})"


def _by_rows(a: Arguments, body: str, shape: Shape, *others: str) -> str:
    """Each row `r` has indices `i` of its own, which makes batch dimensions."""
    if a.ndim < 2:
        raise Invalid(body)
    index = a.index((a.shape[0], *shape), 0, a.shape[1])
    return f"jax.vmap(lambda r, i, *u: {body})({', '.join(['$t0', index, *others])})"


def _row_update(a: Arguments) -> str:
    count, body = a.size(), f"r.at[i].{a.pick(*_COMBINING)}(*u)"
    return _by_rows(a, body, (count,), a.like((a.shape[0], count, *a.shape[2:])))


def _row_update_slice(a: Arguments) -> str:
    update = a.like((a.shape[0], *a.part()[1:]))
    return _by_rows(a, "lax.dynamic_update_slice_in_dim(r, *u, i, 0)", (), update)


def _update_slice(a: Arguments, starts: object) -> str:
    return f"lax.dynamic_update_slice($t0, {a.like(a.part())}, {starts})"


def _of_definite(name: str, a: Arguments) -> str:
    return f"jnp.linalg.{name}($t0 @ $t0.mT + jnp.eye({a.shape[-2:][0]}))"


def _points(a: Arguments, count: int) -> str:
    return ", ".join(a.index((count,), 0, size) for size in a.shape)


def _point_update(a: Arguments) -> str:
    count = a.size()
    return f"$t0.at[{_points(a, count)}].{a.pick(*_COMBINING)}({a.like((count,))})"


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
    each = partial(a.picks, len(space))
    padding = list(zip(each(0, 1, 2, 3, -1), each(0, 1, 2, 3, -1)))
    return (
        f"lax.conv_general_dilated($t0[{'None, ' * added}...], {kernel}, {each(1, 1, 2, 3)}, "
        f"{padding}, {each(1, 1, 2)}, {each(1, 1, 2)}, feature_group_count={groups})"
    )


def _transposed_convolution(a: Arguments) -> str:
    """The array's last dimension is the channel."""
    space = a.ndim - 1
    kernel = a.like((*a.picks(space, 1, 2, 3, 4), a.shape[-1], a.size()))
    window = f"{a.picks(space, 1, 2, 3)}, {a.pick('SAME', 'VALID')!r}"
    return f"lax.conv_transpose($t0[None], {kernel}, {window})"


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
_COMBINING = ("add", "max", "min")
_REDUCTIONS = "sum mean max min prod var median any all ptp count_nonzero nanmax nanmean"
_ALONG_AXIS = (
    "jnp.argmax jnp.argmin jnp.sort jnp.argsort jnp.flip jnp.cumsum jnp.diff jnp.gradient "
    "jnp.linalg.norm jax.nn.softmax jax.nn.logsumexp jax.nn.standardize jnp.trapezoid jnp.unwrap"
)
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")

# Operators that move data between shards in ways of their own. They are drawn more often.
_MOVING: dict[str, Entry] = {
    **{f"at.{name}": partial(_update, name) for name in ("set", "multiply", *_COMBINING)},
    "at.one": lambda a: (
        f"$t0.at[{a.lead}{a.pick(a.between(-a.n, a.n - 1), a.index((), -a.n, a.n))}]"
        f".{a.pick('set', *_COMBINING)}({a.like(a.along())})"
    ),
    "at.rows": _row_update,
    "gather": _gather,
    "scatter": _scatter,
    "index.rows": lambda a: _by_rows(a, "r[i]", a.pick((), (a.size(),))),
    "at.points": _point_update,
    "at.slice": lambda a: f"$t0.at[{a.slices()}].{a.pick('set', 'add', 'max')}({a.like(())})",
    "index": lambda a: f"$t0[{a.lead}{a.some_indices(-a.n, a.n)}]",
    "index.points": lambda a: f"$t0[{_points(a, a.size())}]",
    "index.slice": lambda a: f"$t0[{a.slices()}]",
    "take": lambda a: (
        f"jnp.take($t0, {a.some_indices(-2, a.n + 2)}, {a.axis}, "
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
    "dynamic_update_slice": lambda a: _update_slice(a, a.starts()),
    "static_update_slice": lambda a: _update_slice(a, a.each(0, 4)),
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
    **{name: partial(_reduction, name) for name in _REDUCTIONS.split()},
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
    **{name: partial(_of_definite, name) for name in ("cholesky", "inv", "det", "eigvalsh")},
    "qr": lambda a: f"jnp.linalg.{a.pick('qr', 'svdvals')}($t0)",
    "fftn": lambda a: f"jnp.fft.{a.pick('fftn', 'ifftn', 'irfftn')}($t0, axes={a.axes()}).real",
    **{f"at.{name}": partial(_update, name) for name in ("subtract", "divide")},
    "vmap_update_slice": _row_update_slice,
    "conv_transpose": _transposed_convolution,
    "window_min": lambda a: f"jnp.minimum({_window('np.inf', 'min', a)}, 99)",
    "iota": lambda a: f"$t0 + lax.broadcasted_iota($t0.dtype, $t0.shape, {a.axis})",
    # With a fixed key, JAX promises the same numbers in every layout.
    "random": lambda a: f"$t0 * jax.random.uniform(jax.random.key({a.size()}), $t0.shape)",
    "permutation": lambda a: f"jax.random.permutation(jax.random.key(0), $t0, {a.axis})",
    "outer": lambda a: f"jnp.outer($t0, {a.like((a.size(),))})",
    "vdot": lambda a: f"jnp.vdot($t0, {a.like()})",
    "quantile": lambda a: f"jnp.quantile($t0, 0.3, {a.axes()})",
    "histogram": lambda a: f"jnp.histogram($t0, {a.ascending()}, weights={a.like()})[0]",
    "compress": lambda a: f"jnp.compress({a.like((a.n,), bool)}, $t0, {a.axis}, size={a.n})",
    "lexsort": lambda a: f"jnp.lexsort([$t0, {a.mask()}], {a.axis})",
    "fill_diagonal": lambda a: f"jnp.fill_diagonal($t0, {a.like(())}, inplace=False)",
    "map": lambda a: f"lax.map(jnp.cumsum, $t0, batch_size={a.pick(None, 2, 3)})",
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
    return [*_TABLE, *[*_MOVING] * 3]


def step(draw: Source, name: str, value: Array | None, dtype: Any) -> tuple[Array, Step]:
    if value is None:
        shape = tuple(draw.choice(values.SIZES) for _ in range(draw.choice([1, 1, 2, 2, 2, 3])))
        value = values.distinct(draw, shape, dtype)
    if not value.ndim:
        raise Invalid(name)
    arguments = Arguments(draw, value.shape, dtype)
    call = _TABLE[name](arguments)
    return Sample(call, (value, *arguments.arrays)).step(name)
