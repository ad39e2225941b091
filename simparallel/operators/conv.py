"""Two-dimensional convolution and its two gradients."""

from __future__ import annotations

import dataclasses
import math
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType
from simparallel.errors import Unsupported
from simparallel.graph import Blocks, Rule, Value, Window
from simparallel.host import threads
from simparallel.host.types import Array, Shape
from simparallel.operators import sliding
from simparallel.operators.base import Draw, Operator, Sample, Site, floats, int_tuple, require_nchw
from simparallel.operators.sliding import Slide

# The references take as many images at once as have about this many elements in their patches,
# which then stay in cache, but no fewer than have this many positions, or BLAS would be slow.
_PATCHES, _POSITIONS = 1 << 17, 1 << 10
# The reference of a filter's gradient is the sum of this many parts, whatever the threads.
_PARTS = 4


class _Convolution(Operator):
    """The attributes and geometry that relate an input x, a filter w and an output y."""

    out_channel: int
    kernel_size: Any
    mode: int = 1
    pad_mode: str = "valid"
    pad: Any = 0
    stride: Any = 1
    dilation: Any = 1
    group: int = 1
    data_format: str = "NCHW"

    linear = positional = True
    ndims = range(4, 5)

    def __post_init__(self) -> None:
        require_nchw(self.data_format)
        if self.mode != 1:
            raise Unsupported(f"mode={self.mode} is not supported; only 1, cross-correlation, is.")
        pad_mode = sliding.pad_mode(self.pad_mode, ("valid", "same", "pad"))
        pad = int_tuple(self.pad, "pad")
        if len(pad) not in (1, 4) or min(pad) < 0:
            raise ValueError(f"pad must be 1 or 4 ints of at least 0, not {self.pad!r}.")
        if any(pad) and pad_mode != "pad":
            raise ValueError(f"pad must be 0 when pad_mode is {pad_mode!r}, not {self.pad!r}.")
        if min(int_tuple((self.group, self.out_channel), "group and out_channel")) < 1:
            raise ValueError("group and out_channel must be positive.")
        if self.out_channel % self.group:
            raise ValueError(f"group {self.group} does not divide out_channel {self.out_channel}.")
        self.normalise(
            pad_mode=pad_mode,
            pad=pad * (4 // len(pad)),
            kernel_size=sliding.pair(self.kernel_size, "kernel_size")[2:],
            stride=sliding.pair(self.stride, "stride"),
            dilation=sliding.pair(self.dilation, "dilation"),
        )

    def slides(self, x: Shape) -> list[Slide]:
        return [
            Slide.of(
                x[d], self.kernel_size[d - 2], self.stride[d], self.dilation[d], self.pad_mode, pads
            )
            for d, pads in ((2, self.pad[:2]), (3, self.pad[2:]))
        ]

    def sibling(self, kind: type[_Convolution], *extra: Any) -> Operator:
        return kind(
            *[getattr(self, field.name) for field in dataclasses.fields(_Convolution)], *extra
        )

    def relate(self, form: str, x: Shape, summed: str) -> Rule:
        """The rule for `form`, a text in {x}, {w} and {y}. The result's tiles decide the halos."""
        if len(x) != 4:
            raise ValueError("its input must have 4 dimensions")
        if x[1] % self.group:
            raise ValueError(f"group {self.group} does not divide {x[1]} channels")
        rows, columns = self.slides(x)
        inputs, outputs = x[1] // self.group, self.out_channel // self.group
        numbers = (*x, *self.kernel_size, rows.count, columns.count)
        sizes = dict(zip("nIHWklhwOiog", (*numbers, self.out_channel, inputs, outputs, self.group)))
        tied: dict[str, Blocks | Window]
        if form.endswith("{x}"):
            tied = {"h": rows.read_by("H"), "w": columns.read_by("W")}
        else:
            tied = {"H": rows.reads("h"), "W": columns.reads("w")}
        if self.group == 1:
            text = form.format(x="niHW", w="oikl", y="nohw")
            return Rule(text, sum=summed, whole="kl", tied=tied, sizes=sizes, device_order="nihwo")
        # Channels split only between groups, so each rank keeps whole groups.
        tied |= {"I": Blocks("g"), "O": Blocks("g")}
        text = form.format(x="nIHW", w="Oikl", y="nOhw")
        return Rule(text, sum=summed, whole="klio", tied=tied, sizes=sizes, device_order="nghw")

    def dtypes(self, a: Value, b: Value) -> DType:
        return floats(a, b, same=True)

    def geometry(self, at: Site, x: int, y: int) -> tuple[int, ...]:
        """The kernels' geometry, where x and y are those operands' numbers."""
        starts = zip(self.slides(at.shape(x)), at.offset(x)[2:], at.offset(y)[2:])
        pads = [slide.before + source - target * slide.stride for slide, source, target in starts]
        return (*self.stride[2:], *self.dilation[2:], *pads)

    # The rest serves the references.

    def by_group(self, images: Array) -> Array:
        """(image, channel, height, width) as (group, row, position in any image)."""
        return images.swapaxes(0, 1).reshape(self.group, images.shape[1] // self.group, -1)

    def filters(self, w: Array) -> Array:
        """The filter as (group, output, row)."""
        return w.reshape(self.group, len(w) // self.group, -1)

    def batches(self, x: Shape, y: Shape) -> list[slice]:
        """A few images at a time."""
        positions = y[2] * y[3]
        patch = x[1] * math.prod(self.kernel_size)
        count = max(1, max(_PATCHES // patch, _POSITIONS) // positions)
        return [slice(start, start + count) for start in range(0, x[0], count)]

    def patches(self, x: Array) -> Array:
        """What each output position reads, `by_group`."""
        rows, columns = self.slides(x.shape)
        padded = sliding.padded(x, rows, columns)
        if self.kernel_size == (1, 1):
            return self.by_group(padded[..., :: rows.stride, :: columns.stride])
        found = np.empty((x.shape[1], *self.kernel_size, len(x), rows.count, columns.count))
        for i, j, view in sliding.taps(padded.swapaxes(0, 1), rows, columns):
            found[:, i, j] = view
        return found.reshape(self.group, -1, len(x) * rows.count * columns.count)


class Conv2D(_Convolution):
    """Cross-correlation of NCHW images. Splitting height or width exchanges halos."""

    def rule(self, x: Value, w: Value) -> Rule:
        return self.relate("{x},{w}->{y}", x.shape, "ikl")

    def reference(self, x: Array, w: Array) -> Array:
        rows, columns = self.slides(x.shape)
        y = np.empty((len(x), len(w), rows.count, columns.count))

        def fill(some: slice) -> None:
            place, patches = y[some].swapaxes(0, 1), self.patches(x[some])
            if place.flags.c_contiguous:
                np.matmul(self.filters(w), patches, out=self.by_group(y[some]))
            else:
                place[...] = (self.filters(w) @ patches).reshape(place.shape)

        threads.for_each(fill, self.batches(x.shape, y.shape), x.size + y.size)
        return y

    def kernel(self, x: Array, w: Array, y: Array, at: Site) -> None:
        kernels.conv.forward(x, w, y, self.geometry(at, 0, 2))

    def gradient(self, x: Value, w: Value, y: Value, dy: Value) -> tuple[Value, Value]:
        dx = self.sibling(Conv2DBackpropInput, x.shape)(dy, w)
        return dx, self.sibling(Conv2DBackpropFilter, w.shape)(dy, x)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        group = draw.choice([1, 1, *[g for g in (2, 3, 4) if shape[1] % g == 0]])
        pad_mode = draw.choice(["same", "valid", "pad"])
        pad = tuple(draw.integer(0, 3) if pad_mode == "pad" else 0 for _ in range(4))
        stride = (draw.integer(1, 3), draw.integer(1, 3))
        dilation = (draw.integer(1, 2), draw.integer(1, 2))
        room = (shape[2] + sum(pad[:2]), shape[3] + sum(pad[2:]))
        most = [5 if pad_mode == "same" else (n - 1) // d + 1 for n, d in zip(room, dilation)]
        size = tuple(draw.integer(1, min(5, taps)) for taps in most)
        outputs = draw.size() if group == 1 else group * draw.integer(1, 3)
        op = cls(outputs, size, 1, pad_mode, pad, stride, dilation, group)
        return op, [shape, (outputs, shape[1] // group, *size)]


class Conv2DBackpropInput(_Convolution):
    """The gradient of a convolution's input. A rank fetches the halo of dy that its tile needs."""

    input_sizes: Shape = ()

    public = False

    def rule(self, dy: Value, w: Value) -> Rule:
        return self.relate("{y},{w}->{x}", self.input_sizes, "okl")

    def reference(self, dy: Array, w: Array) -> Array:
        rows, columns = self.slides(self.input_sizes)
        dx = np.empty(self.input_sizes)
        one_to_one = self.kernel_size == self.stride[2:] == (1, 1) and not any(self.pad)

        def fill(some: slice) -> None:
            place = dx[some].swapaxes(0, 1)
            shares = self.filters(w).swapaxes(1, 2) @ self.by_group(dy[some])
            shares = shares.reshape(len(place), *self.kernel_size, -1, *dy.shape[2:])
            if one_to_one:
                place[...] = shares[:, 0, 0]
                return
            total = sliding.padded(np.zeros(place.shape), rows, columns)
            for i, j, view in sliding.taps(total, rows, columns):
                view += shares[:, i, j]
            place[...] = sliding.cropped(total, rows, columns)

        threads.for_each(fill, self.batches(dx.shape, dy.shape), dx.size + dy.size)
        return dx

    def kernel(self, dy: Array, w: Array, dx: Array, at: Site) -> None:
        kernels.conv.input_gradient(dy, w, dx, self.geometry(at, 2, 0))

    def gradient(self, dy: Value, w: Value, dx: Value, again: Value) -> tuple[Value, Value]:
        return self.sibling(Conv2D)(again, w), self.sibling(Conv2DBackpropFilter, w.shape)(
            dy, again
        )


class Conv2DBackpropFilter(_Convolution):
    """The gradient of a convolution's filter: a sum over the batch and the positions."""

    filter_sizes: Shape = ()

    public = False

    def rule(self, dy: Value, x: Value) -> Rule:
        rule = self.relate("{y},{x}->{w}", x.shape, "nhw")
        if tuple(self.filter_sizes) != (expected := tuple(map(rule.sizes.get, "Oikl"))):
            raise ValueError(f"the filter's shape must be {expected}, not {self.filter_sizes}")
        return rule

    def reference(self, dy: Array, x: Array) -> Array:
        batches = self.batches(x.shape, dy.shape)
        parts: list[Any] = [None] * min(_PARTS, len(batches))

        def add_up(part: int) -> None:
            products = (
                self.by_group(dy[some]) @ self.patches(x[some]).swapaxes(1, 2)
                for some in batches[part :: len(parts)]
            )
            parts[part] = reduce(iadd, products)

        threads.for_each(add_up, range(len(parts)), x.size + dy.size)
        dw: Array = reduce(iadd, parts)
        return dw.reshape(self.filter_sizes)

    def kernel(self, dy: Array, x: Array, dw: Array, at: Site) -> None:
        kernels.conv.filter_gradient(dy, x, dw, self.geometry(at, 1, 0))

    def gradient(self, dy: Value, x: Value, dw: Value, again: Value) -> tuple[Value, Value]:
        return self.sibling(Conv2D)(x, again), self.sibling(Conv2DBackpropInput, x.shape)(dy, again)
