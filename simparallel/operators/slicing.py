"""Cutting a part out of a whole, and pasting it into zeros. Each is the other's gradient.

A dimension that is cut can still be split: each rank fetches the window that its part needs.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.graph import Rule, Value, Window, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, Site, int_tuple
from simparallel.operators.shape import dimensions, one_int

# A NumPy index of slices, ints and None, which names every dimension.
Key = tuple[Any, ...]
# The same with ranges for slices, and no negative index.
Picks = tuple[range | int | None, ...]


def along(shape: Shape, axis: int, pick: range | int) -> Picks:
    """All of every dimension but one."""
    return (*map(range, shape[:axis]), pick, *map(range, shape[axis + 1 :]))


def _as_key(picks: Picks) -> Key:
    return tuple(
        slice(x.start, x.stop if x.stop >= 0 else None, x.step) if isinstance(x, range) else x
        for x in picks
    )


def _rule(shape: Shape, picks: Picks, pasting: bool) -> Rule:
    """The rule from a whole of this shape to its part, or with `pasting` the other way."""
    dims = letters(len(shape))
    names = zip(dims, letters(len(shape), 1))
    part, whole, tied, sizes = "", "", {}, dict(zip(dims, shape))
    for pick in picks:
        if pick is None:
            part += "1"
            continue
        old, new = next(names)
        if isinstance(pick, int):
            whole += old
        elif pick == range(sizes[old]):
            part += old
        else:
            part, sizes[new] = part + new, len(pick)
            start, step = pick.start, pick.step
            if step < 0:
                whole += old + new
            elif pasting:
                tied[new] = Window(old, 1, step - 1 - start, -start, step)
            else:
                tied[old] = Window(new, step, start, start)
    text = f"{part}->{dims}" if pasting else f"{dims}->{part}"
    return Rule(text, whole=whole, tied=tied, sizes=sizes)


class _Cutting(Operator):
    """The family of operators that compute `x[key]`."""

    exact = positional = True
    ndims = range(1, 5)

    def key(self, shape: Shape) -> Key:
        """The NumPy index, for an input of this shape."""
        return (slice(None),) * len(shape)

    def rule(self, x: Value) -> Rule:
        return _rule(x.shape, _resolved(self, x.shape), False)

    def reference(self, x: Array) -> Array:
        return x[self.key(x.shape)]

    def kernel(self, x: Array, out: Array, at: Site) -> None:
        kernels.strided.cut(x, out, _resolved(self, at.shape(0)), at.offset(0), at.offset(1))

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return Paste(_resolved(self, x.shape), x.shape)(dout)


@lru_cache(maxsize=4096)
def _resolved(op: _Cutting, shape: Shape) -> Picks:
    dims, picks = enumerate(shape), []
    for item in op.key(shape):
        if item is not None:
            dim, size = next(dims)
            if isinstance(item, int) and not -size <= item < size:
                raise ValueError(f"index {item} is outside dimension {dim}, of size {size}")
            item = range(size)[item]
        picks.append(item)
    return tuple(picks)


class Cut(_Cutting):
    """The part of its input that `picks` names."""

    picks: Picks

    public = False

    def key(self, shape: Shape) -> Key:
        return _as_key(self.picks)


class StridedSlice(_Cutting):
    """`x[begin:end:strides]`. Bit i of a mask changes entry i.

    It leaves out the entry's begin or end, or turns the entry into `...`, `None` or one index.
    """

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    begin: Shape = ()
    end: Shape = ()
    strides: Shape = ()

    arguments = ("begin", "end", "strides")

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            what = f"StridedSlice's {name}"
            if name in self.arguments:
                self.normalise(**{name: int_tuple(value, what)})
            elif one_int(value, what) < 0:
                raise ValueError(f"{what} must not be negative, and is {value}.")
        if self.ellipsis_mask.bit_count() > 1:
            raise ValueError("StridedSlice's ellipsis_mask can have only one bit set.")

    def key(self, shape: Shape) -> Key:
        if not len(self.begin) == len(self.end) == len(self.strides) or 0 in self.strides:
            raise ValueError("begin, end and strides must be of one length, and no stride can be 0")
        key: list[Any] = []
        for entry, (begin, end, stride) in enumerate(zip(self.begin, self.end, self.strides)):
            bit = 1 << entry
            if self.ellipsis_mask & bit:
                key.append(...)
            elif self.new_axis_mask & bit:
                key.append(None)
            elif self.shrink_axis_mask & bit:
                key.append(begin)
            else:
                start = None if self.begin_mask & bit else begin
                key.append(slice(start, None if self.end_mask & bit else end, stride))
        rest = len(shape) - len([item for item in key if item is not None and item is not ...])
        if rest < 0:
            raise ValueError(f"begin {self.begin} has more entries than it has dimensions")
        gap = key.index(...) if ... in key else len(key)
        return (*key[:gap], *[slice(None)] * rest, *key[gap + 1 :])

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        entries: list[Shape] = []
        masks = [0] * 5
        dims = list(shape[: draw.choice([len(shape), draw.integer(1, len(shape))])])
        while dims:
            mask = draw.choice([None] * 8 + [0, 1, 3, 4] + [2] * (not masks[2]))
            if mask is not None:
                masks[mask] |= 1 << len(entries)
            if mask == 2:
                # The entries after an ellipsis are those of the last dimensions.
                dims = list(shape[len(shape) - draw.integer(0, len(dims) - 1) :])
                entries.append((0, 0, 1))
                continue
            size = 1 if mask == 3 else dims.pop(0)
            low = draw.integer(0, size - 1)
            high, step = draw.integer(low, size - 1), draw.choice([1, 1, 2, 3])
            cuts = [(low, high + 1, step), (low - size, size + 1, step)]
            entries.append(draw.choice([(0, size, 1), *cuts, (high, low - size - 1, -step)]))
        return cls(*masks, *zip(*entries)), [shape]  # type: ignore[arg-type, call-arg]


class Slice(_Cutting):
    """The box that starts at `begin`. A `size` of -1 reaches the end."""

    begin: Shape = ()
    size: Shape = ()

    arguments = ("begin", "size")

    def __post_init__(self) -> None:
        self.normalise(
            begin=int_tuple(self.begin, "Slice's begin"), size=int_tuple(self.size, "Slice's size")
        )

    def key(self, shape: Shape) -> Key:
        if not len(self.begin) == len(self.size) == len(shape):
            raise ValueError("begin and size need one entry per dimension")
        key = []
        for begin, size, limit in zip(self.begin, self.size, shape):
            key.append(slice(begin, limit if size == -1 else begin + size))
            if not 0 <= begin < key[-1].stop <= limit:
                raise ValueError(f"the box of size {self.size} at {self.begin} is not inside it")
        return tuple(key)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        begin = tuple(draw.choice([0, draw.integer(0, size - 1)]) for size in shape)
        rests = [size - low for size, low in zip(shape, begin)]
        size = tuple(draw.choice([rest, -1, draw.integer(1, rest)]) for rest in rests)
        return cls(begin, size), [shape]


class ReverseV2(_Cutting):
    """Reverses the dimensions `axis`."""

    axis: Any

    def __post_init__(self) -> None:
        self.normalise(axis=int_tuple(self.axis, "ReverseV2's axis"))

    def key(self, shape: Shape) -> Key:
        axes = dimensions(self.axis, len(shape))
        return tuple(slice(None, None, -1 if dim in axes else 1) for dim in range(len(shape)))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls([dim for dim in range(-len(shape), 0) if draw.choice([False, True])]), [shape]


class _Pasting(Operator):
    """The family of operators whose result is zero but for their input."""

    exact = positional = True

    def frame(self, shape: Shape) -> tuple[Shape, Picks]:
        """The result's shape, and where an input of this shape lies in it."""
        return shape, tuple(map(range, shape))

    def rule(self, x: Value) -> Rule:
        return _rule(*self.frame(x.shape), True)

    def reference(self, x: Array) -> Array:
        shape, picks = self.frame(x.shape)
        out = np.zeros(shape, x.dtype)
        out[_as_key(picks)] = x
        return out

    def kernel(self, x: Array, out: Array, at: Site) -> None:
        out.fill(0)
        kernels.strided.paste(out, x, self.frame(at.shape(0))[1], at.offset(1), at.offset(0))

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return Cut(self.frame(x.shape)[1])(dout)


class Paste(_Pasting):
    """Zeros of `shape`, with the input at `picks`."""

    picks: Picks
    shape: Shape

    public = False

    def frame(self, shape: Shape) -> tuple[Shape, Picks]:
        return self.shape, self.picks


class Pad(_Pasting):
    """Adds `paddings[i] = (before, after)` zeros to dimension i."""

    paddings: Any

    ndims = range(1, 5)

    def __post_init__(self) -> None:
        if not isinstance(self.paddings, tuple | list):
            raise TypeError(f"Pad's paddings must be a tuple of pairs, not {self.paddings!r}.")
        pairs = tuple(int_tuple(pair, "Each of Pad's paddings") for pair in self.paddings)
        if any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
            raise ValueError(f"Pad's paddings must be pairs of counts, not {self.paddings}.")
        self.normalise(paddings=pairs)

    def frame(self, shape: Shape) -> tuple[Shape, Picks]:
        if len(self.paddings) != len(shape):
            raise ValueError(f"paddings {self.paddings} needs one pair per dimension")
        padded = list(zip(shape, self.paddings))
        return (
            tuple([before + size + after for size, (before, after) in padded]),
            tuple([range(before, before + size) for size, (before, _) in padded]),
        )

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        pairs = [(draw.choice([0, 0, 1, 2]), draw.choice([0, 0, 1, 4])) for _ in shape]
        # MindSpore splits dimension 0 over all ranks, which a multiple of its size allows.
        pairs[0] = draw.choice([(0, 0), (0, 0), (1, shape[0] - 1), pairs[0]])
        return cls(pairs), [shape]
