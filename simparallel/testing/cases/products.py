"""Products so large that each rank's share takes the kernels' tiles, panels and register blocks."""

from __future__ import annotations

from simparallel.operators.base import Sample
from simparallel.operators.conv import Conv2D
from simparallel.operators.matmul import MatMul
from simparallel.testing.cases import scales
from simparallel.testing.cases.draws import Source

SCALE = scales.Scale("product", 1, scales.LARGEST, 1)
# About the multiply-adds of each rank.
_WORK = 4_500_000


def _matmul(draw: Source, devices: int, unit: int) -> Sample:
    ta, tb = draw.one_in(2), draw.one_in(2)
    sizes = [scales.between(draw, 100, 480) for _ in range(2)]
    sizes.insert(draw.integer(0, 2), max(_WORK * devices // (sizes[0] * sizes[1]), 100))
    m, k, n = (size - size % unit for size in sizes)
    return MatMul(ta, tb), [(k, m) if ta else (m, k), (n, k) if tb else (k, n)]


def _convolution(draw: Source, devices: int, unit: int) -> Sample:
    size = draw.choice([(3, 3), (3, 3), (2, 3), (3, 2), (4, 1), (5, 2), (1, 3), (1, 1)])
    stride = draw.choice([(1, 1)] * 5 + [(1, 2), (2, 1), (2, 2)])
    dilation = draw.choice([(1, 1)] * 3 + [(2, 1), (1, 2), (2, 2)])
    pad_mode, group = draw.choice(["same", "pad", "valid"]), draw.choice([1] * 7 + [2])
    pad = tuple(draw.integer(0, 2) if pad_mode == "pad" else 0 for _ in range(4))
    inputs, outputs = draw.choice((36, 24, 48, 72, 84, 132)), draw.choice((36, 20, 24, 40, 68))
    positions = _WORK * devices // (inputs * outputs * size[0] * size[1])
    pixels = min(positions * stride[0] * stride[1], scales.LARGEST // 2 // max(inputs, outputs))
    batch = unit * draw.integer(1, 3) if draw.one_in(2) else 1
    height = max(round((pixels / batch) ** 0.5) + draw.integer(-4, 4), 12)
    width = max(pixels // batch // height, 8)
    op = Conv2D(outputs, size, 1, pad_mode, pad, stride, dilation, group)
    image = batch, inputs, height - height % unit, width - width % unit
    return op, [image, (outputs, inputs // group, *size)]


SAMPLES = {Conv2D: _convolution, MatMul: _matmul}
