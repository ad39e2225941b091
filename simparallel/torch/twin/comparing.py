"""Holds the ranks' pieces of one tensor against the twin's values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from simparallel.host.types import Array
from simparallel.torch.twin import tensors
from simparallel.torch.twin.targets import ALL, Piece, Target

# The error that needs no measurement, in epsilons of the largest entry, by the size of the dtype.
_ROUNDING = {1: 1, 2: 2, 4: 128, 8: 128}


class Part(NamedTuple):
    """A piece with the flat array of its rank's whole tensor."""

    piece: Piece
    array: Array
    digest: bytes | None

    def values(self) -> Array:
        return tensors.wide(self.array)[self.piece.held]

    def less(self, whole: Array) -> Part:
        """Its difference from the same places of a tensor of the twin."""
        return Part(self.piece._replace(held=ALL), self.values() - whole[self.piece.places], None)


class Bound(NamedTuple):
    """The most that an element may be off, and the norm that all errors together may have."""

    element: Any
    norm: float = np.inf


def epsilon(*dtypes: Any) -> float:
    return max(float(ml_dtypes.finfo(dtype).eps) for dtype in dtypes)


def rounding(*dtypes: Any) -> float:
    return max(_ROUNDING[dtype.itemsize] * epsilon(dtype) for dtype in dtypes)


def peak(values: Array) -> float:
    return float(np.abs(values).max(initial=0))


def norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64, copy=False)))


class Comparison:
    """`actual` is the twin's `expected` with the ranks' values put in; of copies, the worst."""

    def __init__(self, target: Target, expected: Array, parts: Sequence[Part]) -> None:
        self.target, self.expected, self.parts = target, expected, parts
        self.actual = expected.copy()
        # Whether copies of one element differ from each other.
        self.divided = False
        filled, seen = np.zeros(len(expected), bool), set[Any]()
        for part in parts:
            places = part.piece.places
            where = (
                (places.start, places.stop) if isinstance(places, slice) else places[:8].tobytes()
            )
            if (part.digest, where) in seen:
                continue
            seen.add((part.digest, where))
            values = part.values()
            if filled[places].any():
                known, wanted = self.actual[places], expected[places]
                self.divided |= bool((filled[places] & (known != values)).any())
                better = filled[places] & (abs(values - wanted) <= abs(known - wanted))
                values = np.where(better, known, values)
            self.actual[places], filled[places] = values, True
        self.error = np.abs(self.actual - expected)
        self.dtypes = [tensors.view(target.tensor).dtype, *{part.array.dtype for part in parts}]

    def within(self, bound: Bound) -> bool:
        if not (self.error <= bound.element).all():
            return False
        return bound.norm == np.inf or norm(self.error) <= bound.norm

    def factor(self) -> float:
        """The multiple of the twin's values that is nearest to the ranks'."""
        expected = self.expected.astype(np.float64)
        return float(self.actual @ expected / size) if (size := expected @ expected) else 1.0

    def fits(self, factor: float, bound: Bound) -> bool:
        """Whether the ranks' values are this multiple of the twin's."""
        error, slack = np.abs(self.actual - factor * self.expected), max(abs(factor), 1e-3)
        return (
            bool((error <= 2 * slack * bound.element).all())
            and norm(error) <= 2 * slack * bound.norm
        )

    def ranks_off(self, allowed: Any) -> list[int]:
        limits = np.broadcast_to(allowed, self.expected.shape)
        ranks = set()
        for part in self.parts:
            places = part.piece.places
            if not (abs(part.values() - self.expected[places]) <= limits[places]).all():
                ranks.add(part.piece.source.rank)
        return sorted(ranks)

    def copies(self) -> list[Array]:
        """Each rank's values, if every rank holds the whole tensor."""
        whole = [part for part in self.parts if part.piece.places is ALL]
        return [part.values() for part in whole] if len(whole) == len(self.parts) else []
