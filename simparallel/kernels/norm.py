"""Normalisation. Batch kernels take (batch, channel, rest); layer kernels (row, column)."""

from __future__ import annotations

import math

from simparallel.kernels.jit import Array, helper, kernel


@helper
def _like(array: Array, value: float) -> float:
    """A number in the array's dtype, so that float32 loops stay float32."""
    return array.dtype.type(value)


@kernel
def channel_variance(x: Array, mean: Array, out: Array, count: int) -> None:
    """This shard's share of the variance about a mean that is already global."""
    for c in range(x.shape[1]):
        total, centre = 0.0, mean[c]
        for n in range(x.shape[0]):
            line, part = x[n, c], _like(x, 0)
            for i in range(line.size):
                part += (line[i] - centre) * (line[i] - centre)
            total += part
        out[c] = total / count


@kernel
def normalize(
    x: Array, gamma: Array, beta: Array, mean: Array, variance: Array, y: Array, eps: float
) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            scale = _like(x, gamma[c] / math.sqrt(variance[c] + eps))
            source, target, centre, shift = x[n, c], y[n, c], mean[c], beta[c]
            for i in range(source.size):
                target[i] = (source[i] - centre) * scale + shift


@kernel
def affine_gradient(
    dy: Array, x: Array, mean: Array, variance: Array, dgamma: Array, dbeta: Array, eps: float
) -> None:
    for c in range(x.shape[1]):
        weighted, plain, centre = 0.0, 0.0, mean[c]
        for n in range(x.shape[0]):
            line, upstream = x[n, c], dy[n, c]
            first, second = _like(x, 0), _like(x, 0)
            for i in range(line.size):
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
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            inverse = 1 / math.sqrt(variance[c] + eps)
            scale, centre = _like(x, gamma[c] * inverse), mean[c]
            slope, shift = _like(x, dgamma[c] * inverse / count), _like(x, dbeta[c] / count)
            line, upstream, target = x[n, c], dy[n, c], dx[n, c]
            for i in range(line.size):
                target[i] = (upstream[i] - shift - (line[i] - centre) * slope) * scale


@kernel
def layer_norm(
    x: Array, gamma: Array, beta: Array, y: Array, mean: Array, variance: Array, eps: float
) -> None:
    """gamma and beta repeat along the flattened x; they may be longer or shorter than a row."""
    rows, width = x.shape
    run = min(width, gamma.size)
    for row in range(rows):
        line, total, squares = x[row], _like(x, 0), _like(x, 0)
        for i in range(width):
            total += line[i]
        centre = _like(x, total / width)
        for i in range(width):
            squares += (line[i] - centre) * (line[i] - centre)
        mean[row], variance[row] = centre, squares / width
        inverse = _like(x, 1 / math.sqrt(squares / width + eps))
        for start in range(0, width, run):
            at = (row * width + start) % gamma.size
            source, target, scale, shift = line[start:], y[row, start:], gamma[at:], beta[at:]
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
    rows, width = x.shape
    run = min(width, gamma.size)
    for i in range(gamma.size):
        dgamma[i] = 0
        dbeta[i] = 0
    for row in range(rows):
        centre, inverse = mean[row], _like(x, 1 / math.sqrt(variance[row] + eps))
        plain, weighted = _like(x, 0), _like(x, 0)
        for start in range(0, width, run):
            at = (row * width + start) % gamma.size
            line, upstream, scale = x[row, start:], dy[row, start:], gamma[at:]
            dscale, dshift = dgamma[at:], dbeta[at:]
            for i in range(run):
                product = upstream[i] * ((line[i] - centre) * inverse)
                plain += upstream[i] * scale[i]
                weighted += product * scale[i]
                dscale[i] += product
                dshift[i] += upstream[i]
        shift, slope = _like(x, plain / width), _like(x, weighted / width * inverse)
        for start in range(0, width, run):
            at = (row * width + start) % gamma.size
            line, upstream, scale, target = (
                x[row, start:],
                dy[row, start:],
                gamma[at:],
                dx[row, start:],
            )
            for i in range(run):
                target[i] = (upstream[i] * scale[i] - shift - (line[i] - centre) * slope) * inverse
