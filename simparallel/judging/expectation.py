"""The right values, and how far code that cannot be looked into may be from them.

Such code may lose the last third of its dtype's digits, relative to each element's magnitude: its
own size, plus what cancelled in it. That is measured by disturbing the reference's inputs, or, with
no reference to run, taken to be the size of the tensor's other elements.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from simparallel.dtypes import FLOAT32, FLOAT64, DType, is_float, limits, wide
from simparallel.host.types import Array
from simparallel.judging.doubts import rms
from simparallel.judging.tolerance import largest_finite
from simparallel.sharded.conversion import as_array

Results = Mapping[Any, Array]
Disturb = Callable[[Array], Array]


class Rerun(Protocol):
    """Runs the reference with `disturb` applied to each float input, in float64 or else less."""

    def __call__(self, disturb: Disturb, *, float64: bool) -> Results: ...


_PROBES = 8
# Inputs are disturbed by about this many roundoffs: enough to change how everything rounds.
_NUDGE = 4
# Elements up to this many times the size of an inexact one are taken to be of its kind.
_NEIGHBOURS = 16


def coarsest(dtypes: Iterable[DType]) -> DType | None:
    """The float type with the fewest digits; None if there is no float."""
    return max(filter(is_float, dtypes), key=lambda dtype: limits(dtype)[0], default=None)


def relative_tolerance(dtype: DType, ranks: int) -> float:
    """A third of the digits, and the random rounding of one reduction over all ranks."""
    roundoff = limits(dtype)[0]
    return float(roundoff ** (2 / 3) + roundoff * math.sqrt(ranks))


def prepared(array: Array, disturb: Disturb, *, float64: bool) -> Array:
    """A new array for one run of a NumPy reference. NumPy's own 16-bit sums are too poor."""
    if not is_float(array.dtype):
        return array.copy()
    return np.array(disturb(wide(array)), FLOAT64 if float64 else FLOAT32)


def kept(result: Any, what: str) -> Array:
    """A copy of a function's result, whose buffer the next call may fill again."""
    return as_array(result, what).copy()


def snapshot(shard: Any, what: str) -> Any:
    """`kept`, except that lists and numbers, which have no dtype, stay so."""
    return kept(shard, what) if hasattr(shard, "dtype") else copy.deepcopy(shard)


def undisturbed(array: Array) -> Array:
    return array


class Expectation:
    """`values` by key. `inputs` are those of the reference, if `rerun` can run it again."""

    def __init__(
        self, values: Results, rerun: Rerun | None = None, inputs: Sequence[Array] = ()
    ) -> None:
        self.values = values
        self._inputs = [x for x in inputs if is_float(x.dtype) and x.size]
        self._rerun = rerun if self._inputs else None
        self._probes: dict[tuple[DType, int, int], Results] = {}
        self._responses: dict[tuple[Hashable, DType, int], Any] = {}

    @property
    def measured(self) -> bool:
        """Whether each element has a tolerance of its own."""
        return self._rerun is not None

    def allowances(self, key: Hashable, actual: Array, dtype: DType, ranks: int) -> Iterator[Array]:
        """Growing bounds on each element's error. A result is wrong if it exceeds the last."""
        expected = self.values[key].astype(FLOAT64)
        size = np.where(np.isfinite(expected), np.abs(expected), 0)
        relative = relative_tolerance(dtype, ranks)
        own = relative * size + (ranks + 1) * limits(dtype)[1]
        yield own
        if not self.measured:
            yield own + _cancelled(size, np.abs(actual - expected), dtype, relative)
            return
        gain = relative / (_NUDGE * limits(dtype)[0])
        response: Any = 0.0
        for probe in range(_PROBES):
            response = np.maximum(response, self._respond(key, dtype, probe))
            yield own + gain * response
        # What cancels, as the gradient of a bias before a normalisation does, may come out as
        # exactly zero in every probe. Such elements go by those that showed their noise.
        allowed = own + gain * response
        quiet = size <= allowed
        noise = np.broadcast_to(gain * response, size.shape)[quiet]
        floor = float(np.median(noise[noise > 0])) if noise.any() else 0.0
        if quiet.all():
            least = min(largest_finite(np.abs(wide(x))) or np.inf for x in self._inputs)
            floor = max(floor, _slight(relative, dtype) * least if least < np.inf else 0.0)
        yield np.where(quiet, np.maximum(allowed, floor), allowed)

    def longest_sum(self, key: Hashable) -> float:
        """About the most terms that can meet in one element, going by the inputs' shapes."""
        if not self.measured:
            return math.inf
        count = max(self.values[key].size, 1)
        return max(max([*x.shape, x.size / count]) for x in self._inputs)

    def spread(self, key: Hashable, dtype: DType) -> Any:
        """How far each element typically moves when every input is off by one roundoff."""
        if not self.measured:
            return 0.0
        moves = [self._respond(key, dtype, probe) for probe in range(_PROBES)]
        return sum(moves) / (_PROBES * _NUDGE)

    def furthest(self, key: Hashable, dtype: DType) -> Any:
        """The furthest that any disturbance moves each element, jumps included."""
        found: Any = 0.0
        if self.measured:
            for probe, sign in itertools.product(range(_PROBES), (1, -1)):
                found = np.fmax(found, self._move(key, dtype, probe, sign))
        return found

    def _respond(self, key: Hashable, dtype: DType, probe: int) -> Any:
        """How far one disturbance moves each element. A jump, as of a floor, is no rounding."""
        if (key, dtype, probe) in self._responses:
            return self._responses[key, dtype, probe]
        roundoff, size = limits(dtype)[0], self.values[key].astype(FLOAT64)
        scale = _NUDGE * max(largest_finite(np.abs(wide(x))) for x in (size, *self._inputs))
        response = self._move(key, dtype, probe, 1)
        if np.any(large := response > _NUDGE * roundoff * scale):
            # A slope shows in both directions, and a step on which an input stands only in one.
            both = np.minimum(response, self._move(key, dtype, probe, -1))
            response = np.where(large, both, response)
        response = np.where(response <= roundoff ** (2 / 3) * scale, response, 0)
        self._responses[key, dtype, probe] = response
        return response

    def _move(self, key: Hashable, dtype: DType, probe: int, sign: int) -> Any:
        assert self._rerun is not None
        if (dtype, probe, sign) not in self._probes:
            rng, nudge = np.random.default_rng(probe), sign * _NUDGE * limits(dtype)[0]

            def disturb(x: Array) -> Array:
                return np.asarray(x * (1 + nudge * rng.standard_normal(x.shape)))

            try:
                self._probes[dtype, probe, sign] = self._rerun(disturb, float64=dtype == FLOAT64)
            except Exception:  # the disturbed inputs left the reference's domain
                self._probes[dtype, probe, sign] = {}
        found, right = self._probes[dtype, probe, sign].get(key), self.values[key]
        if found is None or found.shape != right.shape:
            return 0.0
        return np.abs(found.astype(FLOAT64) - right.astype(FLOAT64))


def _cancelled(size: Array, error: Array, dtype: DType, relative: float) -> float:
    """The error that cancellation may leave, going by the size of the tensor's other elements.

    Huge ones that are met to the last bit count for less: they may be a mask's -1e9.
    """
    roundoff, _, largest = limits(dtype)
    distinct = np.unique(np.minimum(size, largest).astype(dtype).astype(FLOAT64))
    if not (distinct := distinct[distinct > 0]).size:
        return 0.0
    reach = _NEIGHBOURS * size[error > 2 * roundoff * size].max(initial=0)
    rounded = size[(error > 0) & (size > 0) & (size <= reach)]
    median = float(np.exp(np.median(np.log(distinct))))
    return max(relative * rms(rounded), _slight(relative, dtype) * median)


def _slight(relative: float, dtype: DType) -> float:
    """A tolerance for weak evidence: half way from `relative` to one roundoff, in digits."""
    return math.sqrt(relative * limits(dtype)[0])
