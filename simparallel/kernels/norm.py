"""Normalisation. Batch kernels take (batch, channel, rest); layer kernels (row, column)."""

from __future__ import annotations

import math

from simparallel.host.types import Array
from simparallel.kernels.jit import at, kernel

# Each kernel rounds its coefficients to `real`, so that float32 loops stay float32.


@kernel
def channel_variance(x: Array, mean: Array, out: Array, count: int) -> None:
    """This shard's share of the variance about a mean that is already global."""
    (batch, channels, rest), real = x.shape, x.dtype.type
    for c in range(channels):
        total, centre = 0.0, mean[c]
        for n in range(batch):
            line, part = at(x, (n * channels + c) * rest), real(0)
            for i in range(rest):
                part += (line[i] - centre) * (line[i] - centre)
            total += part
        out[c] = total / count


@kernel
def normalize(
    x: Array, gamma: Array, beta: Array, mean: Array, variance: Array, y: Array, eps: float
) -> None:
    (batch, channels, rest), real = x.shape, x.dtype.type
    for n in range(batch):
        for c in range(channels):
            scale, centre, shift = real(gamma[c] / math.sqrt(variance[c] + eps)), mean[c], beta[c]
            start = (n * channels + c) * rest
            source, target = at(x, start), at(y, start)
            for i in range(rest):
                target[i] = (source[i] - centre) * scale + shift


@kernel
def affine_gradient(
    dy: Array, x: Array, mean: Array, variance: Array, dgamma: Array, dbeta: Array, eps: float
) -> None:
    (batch, channels, rest), real = x.shape, x.dtype.type
    for c in range(channels):
        weighted, plain, centre = 0.0, 0.0, mean[c]
        for n in range(batch):
            start = (n * channels + c) * rest
            line, upstream, first, second = at(x, start), at(dy, start), real(0), real(0)
            for i in range(rest):
                first += upstream[i] * (line[i] - centre)
                second += upstream[i]
            weighted += first
            plain += second
        dgamma[c] = weighted / math.sqrt(variance[c] + eps)
        dbeta[c] = plain


@kernel
def normalize_gradient(
    dy: Array,
    x: Array,
    gamma: Array,
    mean: Array,
    variance: Array,
    dgamma: Array,
    dbeta: Array,
    dx: Array,
    eps: float,
    count: int,
) -> None:
    (batch, channels, rest), real = x.shape, x.dtype.type
    for n in range(batch):
        for c in range(channels):
            inverse = 1 / math.sqrt(variance[c] + eps)
            scale, centre = real(gamma[c] * inverse), mean[c]
            slope, shift = real(dgamma[c] * inverse / count), real(dbeta[c] / count)
            start = (n * channels + c) * rest
            line, upstream, target = at(x, start), at(dy, start), at(dx, start)
            for i in range(rest):
                target[i] = (upstream[i] - shift - (line[i] - centre) * slope) * scale


@kernel
def layer_norm(
    x: Array, gamma: Array, beta: Array, y: Array, mean: Array, variance: Array, eps: float
) -> None:
    """gamma and beta repeat along the flattened x; they may be longer or shorter than a row."""
    (rows, width), real = x.shape, x.dtype.type
    run = min(width, gamma.size)
    for row in range(rows):
        line, total, squares = at(x, row * width), real(0), real(0)
        for i in range(width):
            total += line[i]
        centre = real(total / width)
        for i in range(width):
            squares += (line[i] - centre) * (line[i] - centre)
        mean[row], variance[row] = centre, squares / width
        inverse = real(1 / math.sqrt(squares / width + eps))
        for part in range(width // run):
            start = row * width + part * run
            source, target = at(x, start), at(y, start)
            scale, shift = at(gamma, start % gamma.size), at(beta, start % gamma.size)
            for i in range(run):
                target[i] = (source[i] - centre) * inverse * scale[i] + shift[i]


@kernel
def layer_norm_gradient(
    dy: Array,
    x: Array,
    gamma: Array,
    mean: Array,
    variance: Array,
    dx: Array,
    dgamma: Array,
    dbeta: Array,
    eps: float,
) -> None:
    (rows, width), real = x.shape, x.dtype.type
    run = min(width, gamma.size)
    for i in range(gamma.size):
        dgamma[i] = 0
        dbeta[i] = 0
    for row in range(rows):
        centre, inverse = mean[row], real(1 / math.sqrt(variance[row] + eps))
        plain, weighted = real(0), real(0)
        for part in range(width // run):
            start = row * width + part * run
            line, upstream, scale = at(x, start), at(dy, start), at(gamma, start % gamma.size)
            dscale, dshift = at(dgamma, start % gamma.size), at(dbeta, start % gamma.size)
            for i in range(run):
                slope, factor = upstream[i], scale[i]
                product = slope * ((line[i] - centre) * inverse)
                plain += slope * factor
                weighted += product * factor
                dscale[i] += product
                dshift[i] += slope
        shift, tilt = real(plain / width), real(weighted / width * inverse)
        for part in range(width // run):
            start = row * width + part * run
            line, upstream, scale = at(x, start), at(dy, start), at(gamma, start % gamma.size)
            target = at(dx, start)
            for i in range(run):
                target[i] = (upstream[i] * scale[i] - shift - (line[i] - centre) * tilt) * inverse
