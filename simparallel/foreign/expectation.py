"""The right values, and how far code that cannot be looked into may be from them.

Such code may lose the last third of its dtype's digits, relative to each element's magnitude: its
own size, plus what cancelled in it. That is measured by disturbing the reference's inputs, or, with
no reference to run, taken to be the size of the tensor's other elements.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from simparallel.checking.tolerance import largest_finite
from simparallel.graph.dtypes import FLOAT32, FLOAT64, DType, is_float, limits
from simparallel.host.buffers import Array
from simparallel.reference import wide

Results = Mapping[Any, Array]
Disturb = Callable[[Array], Array]
# Runs the reference with `disturb` applied to each float input, in float64 or else as declared.
Rerun = Callable[[Disturb, bool], Results]

_PROBES = 8
# Inputs are disturbed by about this many roundoffs: enough to change how everything rounds.
_NUDGE = 4


def coarsest(dtypes: Iterable[DType]) -> DType | None:
    """The float type with the fewest digits; None if there is no float."""
    return max(filter(is_float, dtypes), key=lambda dtype: limits(dtype)[0], default=None)


def relative_tolerance(dtype: DType, ranks: int) -> float:
    """A third of the digits, and the random rounding of one reduction over all ranks."""
    roundoff = limits(dtype)[0]
    return float(roundoff ** (2 / 3) + roundoff * math.sqrt(ranks))


def prepared(array: Array, disturb: Disturb, float64: bool) -> Array:
    """A new array for one run of a NumPy reference. NumPy's own 16-bit sums are too poor."""
    if not is_float(array.dtype):
        return array.copy()
    return np.array(disturb(wide(array)), FLOAT64 if float64 else FLOAT32)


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
        self._probes: dict[DType, list[Results]] = {}
        self._responses: dict[tuple[Hashable, DType], tuple[int, Any]] = {}

    def allowances(self, key: Hashable, actual: Array, dtype: DType, ranks: int) -> Iterator[Array]:
        """Growing bounds on each element's error. A result is wrong if it exceeds the last."""
        expected = self.values[key].astype(FLOAT64)
        size = np.where(np.isfinite(expected), np.abs(expected), 0)
        relative = relative_tolerance(dtype, ranks)
        own = relative * size + (ranks + 1) * limits(dtype)[1]
        yield own
        if self._rerun is None:
            yield own + relative * _typical(size, actual != expected)
            return
        gain = relative / (_NUDGE * limits(dtype)[0])
        count, response = self._responses.get((key, dtype), (0, 0.0))
        if count:
            yield own + gain * response
        while count < _PROBES:
            response = np.maximum(response, self._respond(key, dtype, count, size))
            count += 1
            self._responses[key, dtype] = count, response
            yield own + gain * response

    def _respond(self, key: Hashable, dtype: DType, probe: int, size: Array) -> Any:
        """How far one disturbance moves each element. A jump, as of a floor, is no rounding."""
        assert self._rerun is not None
        roundoff, probes = limits(dtype)[0], self._probes.setdefault(dtype, [])
        if probe == len(probes):
            rng = np.random.default_rng(probe)

            def disturb(x: Array) -> Array:
                return np.asarray(x * (1 + _NUDGE * roundoff * rng.standard_normal(x.shape)))

            try:
                probes.append(self._rerun(disturb, dtype == FLOAT64))
            except Exception:  # the disturbed inputs left the reference's domain
                probes.append({})
        found = probes[probe].get(key)
        if found is None or found.shape != size.shape:
            return 0.0
        response = np.abs(found.astype(FLOAT64) - self.values[key].astype(FLOAT64))
        scale = max(largest_finite(np.abs(wide(x))) for x in (size, *self._inputs))
        return np.where(response <= _NUDGE * roundoff ** (2 / 3) * scale, response, 0)


def _typical(size: Array, inexact: Array) -> float:
    """The size of the elements that were rounded. A mask's -1e9 is met exactly, so is left out."""
    distinct = np.unique(size[size > 0])
    if not distinct.size:
        return 0.0
    rounded = size[inexact & (size > 0)]
    peak = float(rounded.max(initial=0))
    spread = peak and peak * math.sqrt(np.mean(np.square(rounded / peak)))
    return max(spread, float(np.exp(np.median(np.log(distinct)))))
