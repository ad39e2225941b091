"""Where errors alone cannot tell rounding from a fault. It needs only float64 arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from simparallel.host.types import Array

# An error of this share of an element is of the element's own size.
_OWN_SIZE = 0.2
# What right code would do with less than this chance is not put down to chance.
_CHANCE = 1e-4
# How many times the rounding that other elements show an element may be off.
_MARGIN = 8
# A tensor of this many elements shows its cancellation, if it has any.
_TELLING = 128
# An element this many times further off than the bulk was not rounded like them.
_OUTLIER = 16
# Sums of hundreds of terms of one sign differ by less than this share.
_ALIKE = 0.05
_ITERATIONS = 8


def rms(values: Array) -> float:
    """The root mean square, which does not overflow."""
    peak = float(np.abs(values).max(initial=0))
    if not 0 < peak < np.inf:
        return peak
    return peak * math.sqrt(np.mean(np.square(values / peak)))


def unexplained(size: Array, error: Array, own: Array, roundoff: float) -> Array:
    """The small elements whose error is large for them, and is not put down to cancellation.

    `own` is what each may be off by if nothing cancelled in it. A sum that cancels is small and
    as noisy as the large ones, but it is so by chance: such sums are as noisy as each other, lie
    scattered, and come in all sizes. Elements that fail one of these tests are small by nature.
    """
    size, error, own = np.atleast_1d(size, error, own)
    lost = (size > 0) & (error > np.maximum(own, _OWN_SIZE * size))
    off = lost | ((size > 0) & (error > 16 * own))
    found = np.zeros(size.shape, bool)
    for suspects in (lost, off):
        if not suspects.any():
            continue
        others = (size > 0) & ~suspects
        if not others.any():
            return suspects
        noise = _noise(size[others], error[others], roundoff)
        if suspects is lost or np.count_nonzero(others) >= _TELLING:
            found |= suspects & (error > _MARGIN * noise)
        density = _density(size[others])
        reach = np.maximum(size, error)
        if _too_small(size[suspects], density * reach[suspects].max()):
            found |= suspects
        for group in _groups(suspects, size > 0):
            rest, largest = suspects & ~group, reach[group].max()
            as_wrong = (np.count_nonzero(rest) + 1) / np.count_nonzero(size)
            as_small = (np.count_nonzero(size[rest] <= noise) + density * largest) / size.size
            share = min(as_wrong, as_small)
            if _too_close(size, group, share):
                found |= group
    # A zero has no size of its own, so it may be as far off as the other elements are.
    typical = float(np.median(size[size > 0])) if size.any() else 0.0
    worst = max(float(error[size > 0].max(initial=0)), roundoff * typical)
    return found | ((size == 0) & (error > np.maximum(own, _MARGIN * worst)))


def _noise(size: Array, error: Array, roundoff: float) -> float:
    """The largest error that is out of proportion to its element, as cancellation leaves them."""
    relative = error / size
    usual = roundoff + float(np.median(relative[size >= np.median(size)]))
    return float(error[relative > 3 * usual].max(initial=0))


def _density(size: Array) -> float:
    """How many elements there are per unit of size near zero, at a high estimate."""
    ordered = np.sort(size)
    return float(np.max(np.arange(1, len(ordered) + 1) / ordered))


def _too_small(size: Array, likely: float) -> bool:
    """Whether these elements are no accident, where `likely` such elements are to be expected."""
    return min(likely, 1.0) ** min(len(np.unique(size)), 3) < _CHANCE


def _groups(suspects: Array, counted: Array) -> Iterator[Array]:
    """The largest patch of neighbouring suspects, and lines that consist mostly of them."""
    from scipy import ndimage  # slow to import, and seldom needed

    labels, _ = ndimage.label(suspects)
    yield labels == np.bincount(labels[suspects]).argmax()
    for dim in range(suspects.ndim):
        counts = suspects.sum(dim, keepdims=True)
        counts[2 * counts <= counted.sum(dim, keepdims=True)] = 0
        if counts.any():
            line = np.zeros(counts.shape, bool)
            line.flat[counts.argmax()] = True
            yield suspects & line


def _too_close(size: Array, group: Array, share: float) -> bool:
    """Whether a group is no accident, where this `share` of all elements is like its members."""
    count = len(np.unique(size[group]))  # copies of one element cancel together
    # There are about this many times as many shapes of a patch for each further element.
    shapes = 2 * max(2, sum(length > 1 for length in size.shape))
    return count > 1 and size.size * min(shapes * share, 1.0) ** count < _CHANCE


def is_outer_product(error: Array) -> bool:
    """Whether an error is mostly one column times one row, as a missing product's is."""
    if error.ndim < 2 or not error.any():
        return False
    matrix = error.reshape(-1, error.shape[-1]) / np.abs(error).max()
    row = matrix[np.square(matrix).sum(1).argmax()]
    for _ in range(_ITERATIONS):
        row = (matrix @ row) @ matrix
        row = row / np.linalg.norm(row)
    share = np.square(matrix @ row).sum() / np.square(matrix).sum()
    # The largest singular value of independent noise has about this share.
    by_chance = sum(length**-0.5 for length in matrix.shape) ** 2
    return bool(share > max(0.7, by_chance))


def is_noise(actual: Array, expected: Array, roundoff: float, most: float) -> bool:
    """Whether the error is what many roundings leave, if they lose at `most` this share.

    It then lies all over the tensor: it spoils no part alone, and is no clean factor.
    """
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return False
    actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    size, error = np.abs(expected), np.abs(actual - expected)
    if not (size.any() and rms(error) <= most * rms(size)):
        return False
    bulk = max(roundoff, float(np.quantile(error[size > 0] / size[size > 0], 0.4)))
    if np.any(error > _OUTLIER * bulk * (size + _surroundings(size))):
        return False
    return not _is_scaled(actual, expected, roundoff)


def has_stalled(actual: Array, expected: Array, roundoff: float) -> bool:
    """Whether these may be long sums of one sign, whose terms fell below their last digit.

    Such sums are nearly equal, and all fall short. Equal terms stop one at a power of two.
    """
    shares = actual / expected
    if not np.all((shares > 0) & (shares < 1)):
        return False
    relative = expected / expected.flat[0]
    if np.ptp(relative) == 0:
        return bool(np.all(np.abs(np.frexp(actual)[0]) == 0.5))
    return bool(relative.std() < _ALIKE) and not _is_scaled(actual, expected, roundoff)


def _is_scaled(actual: Array, expected: Array, roundoff: float) -> bool:
    """Whether one factor explains most of the error, and how the elements differ."""
    peak = np.abs(expected).max()
    actual, expected = actual / peak, expected / peak
    factor = np.sum(actual * expected) / np.sum(expected * expected)
    left = rms(actual - factor * expected)
    explained = min(rms(actual - expected), float(actual.std()))
    return bool(4 * left < explained and left < 4 * roundoff * rms(actual))


def _surroundings(size: Array) -> Array:
    """For each element, the typical size of the largest of the lines that it lies in."""
    found = np.zeros(size.shape)
    for dim in range(size.ndim):
        count = np.maximum(np.count_nonzero(size, dim, keepdims=True), 1)
        found = np.maximum(found, size.sum(dim, keepdims=True) / count)
    return found
