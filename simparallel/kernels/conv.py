"""Convolution and its two gradients, as `tiles` of im2col and matrix products.

Python walks the tiles; only the copying and the products are compiled. A large convolution goes to
`shifted` instead, if its window has several rows and moves down one at a time.
"""

from __future__ import annotations

from simparallel.host.types import Array, Shape
from simparallel.kernels import shifted, tiles
from simparallel.kernels.im2col import Operand
from simparallel.kernels.products.panels import product


def forward(x: Array, w: Array, y: Array, geometry: Shape) -> None:
    if not (w.size and y.size):
        y.fill(0)
        return
    if shifted.forward(x, w, y, geometry):
        return
    tiling = tiles.tiling(x, w.shape, y, geometry)
    source, staged = Operand(x, tiling.x_scratch), Operand(y, tiling.y_scratch)
    filters = w.ravel()
    for tile in tiling.tiles:
        for index, slab in enumerate(tile.slabs):
            sizes = tile.outputs, tile.positions, slab.depth
            form = (0, 0, *sizes, *slab.w[:2], *slab.x[:2], min(index, 1), *tile.y[:2])
            product(filters, source.read(slab.x), staged.target(tile.y), form)
        staged.store(tile.y, False)


def input_gradient(dy: Array, w: Array, dx: Array, geometry: Shape) -> None:
    if not (dx.size and w.size and dy.size):
        dx.fill(0)
        return
    if shifted.input_gradient(dy, w, dx, geometry):
        return
    tiling = tiles.tiling(dx, w.shape, dy, geometry)
    if not tiling.pointwise:
        dx.fill(0)
    staged, source = Operand(dx, tiling.x_scratch), Operand(dy, tiling.y_scratch)
    filters = w.ravel()
    for tile in tiling.tiles:
        upstream = source.read(tile.y)
        for slab in tile.slabs:
            sizes = slab.depth, tile.positions, tile.outputs
            form = (1, 0, *sizes, *slab.w[:2], *tile.y[:2], 0, *slab.x[:2])
            product(filters, upstream, staged.target(slab.x), form)
            staged.store(slab.x, not tiling.pointwise)


def filter_gradient(dy: Array, x: Array, dw: Array, geometry: Shape) -> None:
    if not (dw.size and dy.size):
        dw.fill(0)
        return
    if shifted.filter_gradient(dy, x, dw, geometry):
        return
    tiling = tiles.tiling(x, dw.shape, dy, geometry)
    images, source = Operand(x, tiling.x_scratch), Operand(dy, tiling.y_scratch)
    filters = dw.ravel()
    for tile in tiling.tiles:
        upstream = source.read(tile.y)
        for slab in tile.slabs:
            sizes = tile.outputs, slab.depth, tile.positions
            form = (0, 1, *sizes, *tile.y[:2], *slab.x[:2], 1 - tile.opens, *slab.w[:2])
            product(upstream, images.read(slab.x), filters, form)
