"""Says whether a sharded run differs from the unsharded one by more than a right one may."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from simparallel.dtypes import DType, is_float, limits
from simparallel.errors import Mismatch, TooLarge
from simparallel.frameworks.case import Case, Operand, Placing, Step
from simparallel.frameworks.framework import FRAMEWORKS, Crashed, Refused, Runner, Sharded
from simparallel.host.types import Array
from simparallel.judging.diagnosis import Subject
from simparallel.judging.expectation import Expectation, coarsest
from simparallel.judging.judge import Judge
from simparallel.judging.tolerance import largest_finite
from simparallel.judging.verdicts import require

_PROBES = 3
# A framework may do a part of float64 work in float32. That is not the kind of fault sought here.
_LEAST_NUDGE = 1e-6


class Outcome(NamedTuple):
    """The manual has a table of the verdicts."""

    verdict: str
    message: str = ""
    collectives: frozenset[str] = frozenset()


class _Unstable(Exception):
    """The case has no one right answer."""


@np.errstate(all="ignore")
def assess(case: Case, run: Sharded | None = None) -> Outcome:
    """Judge this sharded run of a case, or else a new one."""
    runner = FRAMEWORKS[case.against].runner()
    try:
        expected = runner.unsharded(case)
    except Exception as error:
        return Outcome("invalid", f"{type(error).__name__}: {error}")
    try:
        run = run or runner.sharded(case)
    except Refused as error:
        return Outcome("refused", str(error))
    except Crashed as error:
        return Outcome("crashed", str(error))
    except TooLarge as error:
        return Outcome("too large", str(error))
    try:
        shown = _agree(case, run, expected)
        if shown is None:
            shown = _require(case, run, expected, *_leeway(runner, case, expected))
    except _Unstable as reason:
        return Outcome("inconclusive", str(reason), run.collectives)
    except Mismatch as error:
        return Outcome("failed", str(error), run.collectives)
    if not shown:
        return Outcome("inconclusive", "Every result is zero or not finite.", run.collectives)
    return Outcome("checked", "", run.collectives)


def _agree(case: Case, run: Sharded, expected: list[Array]) -> bool | None:
    """Whether anything was shown, or None if a result is beyond the plain tolerance."""
    shown = False
    for right, seen in zip(expected, run.results):
        if any(x.dtype != right.dtype for x in seen):
            return None
        layout = case.mesh.layout(*[None] * right.ndim)
        finding = Judge(Expectation({0: right}), 0).agrees(dict(enumerate(seen)), layout)
        if finding is None:
            return None
        shown |= finding.shown
    return shown


def _require(
    case: Case, run: Sharded, expected: list[Array], dtypes: list[DType], spares: list[Any]
) -> bool:
    """Whether anything was shown. Raises Mismatch."""
    names = ["The result", *[f"The gradient of {name}" for name in case.differentiated]]
    shown = False
    for name, right, seen, spare in zip(names, expected, run.results, spares):
        for found in seen:
            if found.shape != right.shape or found.dtype != right.dtype:
                raise Mismatch(
                    f"{name} is {found.dtype}{list(found.shape)}, but unsharded it is "
                    f"{right.dtype}{list(right.shape)}."
                )
        judge = Judge(Expectation({0: right}), 0, dtypes, spare=spare)
        layout = case.mesh.layout(*[None] * right.ndim)
        shown |= require(judge, dict(enumerate(seen)), layout, Subject(name)).shown
    return shown


def _leeway(runner: Runner, case: Case, expected: list[Array]) -> tuple[list[DType], list[Any]]:
    """The dtypes that took part, and how much further each result may be off.

    That is how far it moves when the operands, and the values between steps, are disturbed by
    much more than rounding. A result that jumps stands on a tie or is ill-conditioned.
    """
    between = [runner.unsharded(case.prefix(count))[0] for count in range(1, len(case.steps))]
    arrays = [*[x.array for x in case.operands.values()], *between, *expected]
    if not all(np.isfinite(x).all() for x in (*between, *expected)):
        raise _Unstable("A value is infinite or NaN even without sharding.")
    dtypes = [x.dtype for x in arrays]
    if (dtype := coarsest(dtypes)) is None:
        return dtypes, [0.0] * len(expected)
    nudge = max(math.sqrt(limits(dtype)[0]), _LEAST_NUDGE)
    # What cancels to zero keeps the rounding of the values that went into it.
    noise = limits(dtype)[0] ** (2 / 3) * max(_peak(x) for x in arrays if is_float(x.dtype))
    moves = [np.zeros(x.shape) for x in expected]
    for probe in _disturbed(case, between, nudge):
        try:
            found = runner.unsharded(probe)
        except Exception:
            raise _Unstable("The operands are at the edge of the operator's domain.") from None
        for move, moved, right in zip(moves, found, expected):
            if moved.shape != right.shape:
                raise _Unstable("A result's shape changes when the operands are disturbed.")
            np.maximum(move, np.abs(moved.astype(float) - right.astype(float)), out=move)
    spares = []
    for move, right in zip(moves, expected):
        smooth = math.sqrt(nudge) * max(_peak(right), 1) if is_float(right.dtype) else 0
        if not np.all(move <= smooth):
            raise _Unstable("A result jumps when the operands are disturbed: a tie, or a pole.")
        spares.append(2 * move + nudge * _peak(right) + noise if is_float(right.dtype) else 0.0)
    return dtypes, spares


def _peak(array: Array) -> float:
    return largest_finite(np.abs(array.astype(float)))


def _disturbed(case: Case, between: Sequence[Array], nudge: float) -> Iterator[Case]:
    """Pairs of opposite disturbances: one of a pair always breaks a tie the other way."""
    for seed in range(_PROBES):
        for sign in (1, -1):
            yield _shaken(case, between, sign * nudge, np.random.default_rng(seed))


def _shaken(case: Case, between: Sequence[Array], nudge: float, rng: np.random.Generator) -> Case:
    first = case.first

    def noise(array: Array) -> Array:
        """In proportion to each element, but zeros must move too: they tie."""
        size, peak = np.abs(array.astype(float)), _peak(array) or 1.0
        size = np.where(np.isfinite(size) & (size > 1e-9 * peak), size, peak)
        return np.asarray(nudge * size * rng.uniform(-1, 1, array.shape), array.dtype)

    def shake(x: Operand) -> Operand:
        # A loss compares its labels exactly, so it would always seem to stand on a jump.
        labels = x is not first and np.isin(x.array, (-1, 0, 1)).all()
        if labels or not is_float(x.array.dtype):
            return x
        return replace(x, array=np.asarray(x.array + noise(x.array)))

    case = case.with_operands(shake)
    steps = []
    for step, value in zip(case.steps, between):
        added = Operand(noise(value), Placing.whole(value.ndim))
        steps += [step, Step("add", "y = $t0 + $t1", (added,))]
    return replace(case, steps=(*steps, case.steps[-1]))
