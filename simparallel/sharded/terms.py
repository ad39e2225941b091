"""Terms of a pending reduction that reveal faults, and still reduce to exactly the given values."""

from __future__ import annotations

import math

import numpy as np

from simparallel.dtypes import is_float, limits
from simparallel.host.types import Array

# A term is at most about this many times the largest value.
_HEADROOM = 4
_HUGE = 1e300


def revealing_terms(
    total: Array, count: int, reduction: str, rng: np.random.Generator
) -> list[Array]:
    """`count` arrays like `total`. Which of them matters most differs from element to element."""
    if total.dtype.kind == "b" and reduction not in ("max", "min"):
        raise TypeError(f"Booleans can have a pending max or min, but not a {reduction}.")
    flat = total.reshape(-1)
    with np.errstate(all="ignore"):
        if reduction in ("max", "min"):
            terms = _losers(flat, count, reduction, rng)
        elif reduction == "prod":
            terms = _factors(flat, count, rng)
        else:
            terms = (_float_terms if is_float(flat.dtype) else _integer_terms)(flat, count, rng)
        if reduction == "mean":
            scaled = terms.astype(float) * count
            fits = scaled.astype(flat.dtype).astype(float)
            usable = np.isfinite(fits) if is_float(flat.dtype) else fits == scaled
            terms = np.where(usable.all(0), scaled.astype(flat.dtype), flat)
    shuffled = rng.permuted(terms.astype(flat.dtype), axis=0)
    return [term.reshape(total.shape) for term in shuffled]


def _float_terms(total: Array, count: int, rng: np.random.Generator) -> Array:
    """Multiples of one power of two per element, so small that no order of summation rounds."""
    roundoff, smallest, largest = limits(total.dtype)
    digits, wide = round(-math.log2(roundoff)), total.astype(float)
    size = np.where(np.isfinite(wide), np.abs(wide), 0)
    fraction, exponent = np.frexp(size)
    bits = np.ldexp(fraction, 53).astype(np.int64)
    last_bit = np.where(size > 0, np.ldexp((bits & -bits).astype(float), exponent - 53), np.inf)
    ceiling = min(_HEADROOM * (float(size.max(initial=0)) or 1.0), largest)
    coarsest = max(math.ldexp(1.0, math.frexp(ceiling)[1] - digits), smallest)
    unit = np.minimum(last_bit, coarsest)
    units = _signed_shares((size / unit).astype(np.int64), 2**digits - 1, count, rng)
    terms: Array = units * np.copysign(unit, wide)
    terms[0] = np.where(np.isfinite(wide), terms[0], wide)
    return terms


def _integer_terms(total: Array, count: int, rng: np.random.Generator) -> Array:
    top = min(int(np.iinfo(total.dtype).max), 2**53)
    # What lies beyond `top` stays with the first term.
    part = np.clip(total, -top if total.dtype.kind == "i" else 0, top).astype(np.int64)
    size = np.abs(part)
    if total.dtype.kind == "u":
        terms = _shares(size, count, rng)
    else:
        limit = min(_HEADROOM * (int(size.max(initial=0)) + count), top)
        terms = _signed_shares(size, limit, count, rng) * np.where(part < 0, -1, 1)
    terms = terms.astype(total.dtype)
    terms[0] += total - part.astype(total.dtype)
    return terms


def _signed_shares(size: Array, limit: int, count: int, rng: np.random.Generator) -> Array:
    """Integers that add up to `size`, of which the positive ones add up to at most `limit`."""
    excess = ((limit - size) * rng.uniform(0.25, 1, size.shape)).astype(np.int64)
    negative = count // 2
    gains = _shares(size + excess, count - negative, rng)
    return np.concatenate([gains, -_shares(excess, negative, rng)])


def _shares(amount: Array, count: int, rng: np.random.Generator) -> Array:
    cuts = np.sort(rng.integers(0, amount, (count - 1, len(amount)), endpoint=True), axis=0)
    return np.diff(cuts, axis=0, prepend=0, append=amount[None])


def _losers(total: Array, count: int, reduction: str, rng: np.random.Generator) -> Array:
    """The values themselves, and others that lose to them."""
    wide = total.astype(float)
    scale = float(np.abs(wide).max(initial=0, where=np.isfinite(wide))) or 1.0
    gaps = min(scale, _HUGE) * rng.uniform(0, _HEADROOM, (count - 1, len(total)))
    others = wide - gaps if reduction == "max" else wide + gaps
    if total.dtype.kind == "b":
        others = others > 0.5
    elif not is_float(total.dtype):
        others = np.clip(np.rint(others), np.iinfo(total.dtype).min, np.iinfo(total.dtype).max)
    loser = np.minimum if reduction == "max" else np.maximum
    return np.concatenate([total[None], loser(others.astype(total.dtype), total)])


def _factors(total: Array, count: int, rng: np.random.Generator) -> Array:
    """The values times a sign or a power of two, and factors that undo it."""
    terms = np.ones((count, len(total)), total.dtype)
    terms[0] = total
    if total.dtype.kind != "u":
        choices = [-2.0, -0.5, 0.5, 2.0] if is_float(total.dtype) else [-1, 1]
        factor = rng.choice(choices, len(total)).astype(total.dtype)
        rest = (total / factor if is_float(total.dtype) else total * factor).astype(total.dtype)
        exact = rest * factor == total
        terms[0, exact], terms[1, exact] = rest[exact], factor[exact]
    return terms
