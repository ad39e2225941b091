"""Judges one optimizer step: the values before it, the gradients, the options and the update."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from simparallel.errors import Inconclusive, Mismatch
from simparallel.host.types import Array
from simparallel.layout.names import show_ranks
from simparallel.torch.declarations import Declared
from simparallel.torch.twin import wording
from simparallel.torch.twin.comparing import Bound, Comparison, epsilon, norm, peak, rounding
from simparallel.torch.twin.targets import Target

# How much further than any probe the ranks may be from the twin.
_MARGIN = 4.0
# The seeds of the probes: two at first, and four more before the ranks are blamed.
_ROUNDS = ((0, 1), (2, 3, 4, 5))
# A bound above this share of the gradient could hide a fault.
_LOOSE = 0.5
# Agreement within this share does not come about by chance.
_TIGHT = 1e-3
_OTHER_MEANING = "If the script means something else on one rank, give --twin or --twin-args."

# It is given a phase and a seed, and repeats the step with noise. None means that it failed.
Probe = Callable[[str, int], Mapping[Target, Array] | None]


class Judge:
    """`guesses` are the reasons why the twin may not compute what the ranks mean to."""

    def __init__(self, probe: Probe, declared: Declared) -> None:
        self._probe, self._declared = probe, declared
        self.step = 0
        self.guesses: Sequence[str] = ()
        self.counts: Mapping[int, str] = {}
        # Gives a sentence on the first module whose output differs, if one does.
        self.locate: Callable[[], list[str]] = list
        # The bounds that were last measured, as shares of the norm of the whole gradient.
        self._measured: dict[Target, Bound] = {}
        # Whether a gradient has agreed, which none does under a wrong guess.
        self.confirmed = False
        # The norm of the last gradients' bounds, and of their errors, as shares of their own.
        self.slack = self.error = 0.0

    def values(self, comparison: Comparison, when: str = "") -> None:
        """Before a step the ranks hold what the last one gave, unless both sides change it."""
        if comparison.within(bound := self.bound_of_values(comparison)):
            return
        if self.step == 1 and not when:
            cause = "its copies start unequal" if comparison.divided else ""
            note = "Seed the ranks alike, or broadcast it."
        else:
            cause = ""
            note = when or "The last update was right, so it was changed or not gathered since."
        error = wording.mismatch(
            "value", comparison, bound, self.step, self.counts, cause=cause, more=[note]
        )
        self._raise(error, certain=self.confirmed)

    @staticmethod
    def bound_of_values(comparison: Comparison) -> Bound:
        sizes = np.abs(comparison.expected)
        if min(dtype.itemsize for dtype in comparison.dtypes) < 4:
            return Bound(epsilon(*comparison.dtypes) * sizes + 1e-7)
        return Bound(16 * epsilon(*comparison.dtypes) * (sizes + sizes.mean()))

    def gradients(self, comparisons: Sequence[Comparison], layout_is_known: bool) -> None:
        if bad := [x.target.label for x in comparisons if not np.isfinite(x.expected).all()]:
            raise Inconclusive(
                f"At step {self.step} the twin's gradient of {bad[0]} is not finite, so there is "
                "nothing to compare with. Use --steps to stop before that."
            )
        total = math.hypot(*[norm(x.expected) for x in comparisons])
        bounds = {x.target: self._bound(x, total) for x in comparisons}
        failed = [x for x in comparisons if not x.within(bounds[x.target])]
        if failed:
            for target, measured in self._measure("gradient", comparisons, failed).items():
                self._measured[target] = Bound(
                    measured.element / (total or 1), measured.norm / (total or 1)
                )
            bounds = {x.target: self._bound(x, total) for x in comparisons}
            failed = [x for x in comparisons if not x.within(bounds[x.target])]
        widths = [
            min(bounds[x.target].norm, bounds[x.target].element * x.error.size**0.5)
            for x in comparisons
        ]
        self.slack = math.hypot(*widths) / (total or 1)
        if failed:
            self._blame(comparisons, failed, bounds, layout_is_known)
        if self.slack > _LOOSE:
            raise Inconclusive(
                f"At step {self.step} rounding alone could move the gradient by {self.slack:.0%}, "
                "which would hide a fault. Run the script in a wider dtype."
            )
        self.error = math.hypot(*[norm(x.error) for x in comparisons]) / (total or 1)
        self.confirmed = self.confirmed or total > 0

    def _bound(self, comparison: Comparison, total: float) -> Bound:
        share = rounding(*comparison.dtypes)
        if declaration := self._declared.find("tolerance", comparison.target.name):
            share = max(share, declaration.value)
        least = Bound(share * peak(comparison.expected))
        measured = self._measured.get(comparison.target)
        if measured is None or measured.element * total <= least.element:
            return least
        return Bound(
            measured.element * total, max(measured.norm * total, share * norm(comparison.expected))
        )

    def _measure(
        self, phase: str, comparisons: Sequence[Comparison], failed: Sequence[Comparison]
    ) -> dict[Target, Bound]:
        bounds = {comparison.target: Bound(0.0, 0.0) for comparison in comparisons}
        for seeds in _ROUNDS:
            for seed in seeds:
                disturbed = self._probe(phase, seed)
                if disturbed is None:
                    raise Inconclusive(
                        f"At step {self.step} the {phase} of {failed[-1].target.label} differs, "
                        "and the step could not be repeated to measure its rounding. Run the "
                        "script in float64, or give a bound with declare.tolerance."
                    )
                for comparison in comparisons:
                    moved = np.nan_to_num(
                        disturbed[comparison.target] - comparison.expected, nan=np.inf
                    )
                    element, whole = bounds[comparison.target]
                    bounds[comparison.target] = Bound(
                        max(element, _MARGIN * peak(moved)), max(whole, _MARGIN * norm(moved))
                    )
            if all(x.within(bounds[x.target]) for x in failed):
                break
        return bounds

    def _blame(
        self,
        comparisons: Sequence[Comparison],
        failed: list[Comparison],
        bounds: dict[Target, Bound],
        layout_is_known: bool,
    ) -> NoReturn:
        telling = {
            x.target: bounds[x.target]
            for x in comparisons
            if peak(x.expected) > bounds[x.target].element
        }
        divided = [x for x in failed if x.divided]
        blamed, factor, notes = wording.culprit(
            failed, telling | {x.target: bounds[x.target] for x in failed}
        )
        if divided and blamed not in divided:
            blamed, factor, notes = wording.culprit(divided, bounds)
        if factor != 1:
            blamed = Comparison(blamed.target, blamed.expected * factor, blamed.parts)
        agreeing = [
            x for x in comparisons if x.target in telling and _confirms(x, bounds[x.target])
        ]
        tight = any(bounds[x.target].element < _TIGHT * peak(x.expected) for x in agreeing)
        confirmed = tight or 3 * len(agreeing) > len(telling)
        if not confirmed and not divided:
            notes += self.locate()
            notes.append(_OTHER_MEANING)
        error = wording.mismatch(
            "gradient", blamed, bounds[blamed.target], self.step, self.counts, more=notes
        )
        whole = (
            bool(blamed.copies()) and len({x.piece.source.about.value for x in blamed.parts}) == 1
        )
        self._raise(error, certain=confirmed or (blamed.divided and (layout_is_known or whole)))

    def clipping(
        self, own: Sequence[tuple[float, float]], ranks: Sequence[Any], scale: float
    ) -> None:
        """Clipping erases a factor that all gradients share, and leaves it in their norm."""
        for (expected, limit), items in zip(own, ranks):
            allowed = max(self.slack, _TIGHT) * expected
            wrong = [
                x
                for x in items
                if abs(x.detail[0] - scale * expected) > allowed
                and min(x.detail[0], expected) > limit
            ]
            if wrong:
                found, off = wrong[0].detail[0], tuple(item.rank for item in wrong)
                ratio = found / expected
                count = round(max(ratio, 1 / ratio))
                meaning = (
                    f", and {count} is {self.counts[count]}"
                    if count in self.counts and abs(max(ratio, 1 / ratio) - count) < 0.01 * count
                    else ""
                )
                cause = f"it is {ratio:.4g} times the unsharded value{meaning}"
                message = (
                    f"the norm of the gradients before clipping differs on {show_ranks(off)} at "
                    f"step {self.step}: {cause}. It is {found:.6g}, expected {expected:.6g}. "
                    "Clipping hides that factor only while the norm is above its limit."
                )
                error = Mismatch(message, phase="backward", step=self.step, ranks=off, cause=cause)
                self._raise(error, certain=not self.guesses)

    def updates(self, comparisons: Sequence[Comparison], before: Mapping[Target, Array]) -> None:
        """The twin was given the ranks' gradients, so only its own arithmetic can differ."""
        bounds = {}
        for x in comparisons:
            last_bits = (4 if min(d.itemsize for d in x.dtypes) > 2 else 1) * epsilon(*x.dtypes)
            moved = peak(x.expected - before[x.target])
            bounds[x.target] = Bound(last_bits * np.abs(x.expected) + rounding(*x.dtypes) * moved)
        if not (failed := [x for x in comparisons if not x.within(bounds[x.target])]):
            return
        measured = self._measure("update", failed, failed)
        for x in reversed(failed):
            bound = Bound(bounds[x.target].element + measured[x.target].element)
            if not x.within(bound):
                x.actual, x.expected = x.actual - before[x.target], x.expected - before[x.target]
                x.parts = [part.less(before[x.target]) for part in x.parts]
                note = "Its gradient is right, so the fault is in the optimizer's step."
                raise wording.mismatch("update", x, bound, self.step, self.counts, more=[note])

    def _raise(self, error: Mismatch, *, certain: bool) -> NoReturn:
        if certain or not self.guesses:
            raise error
        found = str(error).removesuffix(_OTHER_MEANING)
        raise Inconclusive(
            f"The twin disagrees, but may be wrong: {found}\n  " + "\n  ".join(self.guesses)
        )


def _confirms(comparison: Comparison, bound: Bound) -> bool:
    """Whether a gradient is the twin's, or some multiple of it that cannot be chance."""
    if comparison.within(bound):
        return True
    varied = len(np.unique(comparison.expected[:64])) > 2
    return (
        varied and abs(comparison.factor()) > _TIGHT and comparison.fits(comparison.factor(), bound)
    )
