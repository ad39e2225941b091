"""Fuzzing one operator from Python, above all a user's own."""

from __future__ import annotations

from typing import Any

from simparallel.arguments import require_positive
from simparallel.errors import Inconclusive, Mismatch
from simparallel.frontend.primitive import Primitive
from simparallel.testing.campaign import Campaign
from simparallel.testing.cases import catalogue, splits
from simparallel.testing.cases.draws import Replayed


def fuzz_operator(
    operator: type[Primitive], cases: int = 100, *, seed: int = 0, **options: Any
) -> dict[str, int]:
    """Check an operator under random shapes and strategies, and its gradient by differences.

    `options`, such as `devices` and `rules`, are `sp.check`'s. It returns how many cases had each
    kind of split. A failure is shrunk, and raised as a Mismatch that holds it as a script. It
    raises Inconclusive if no case shows anything, or if none can confirm the gradient.
    """
    if not (isinstance(operator, type) and issubclass(operator, Primitive)):
        raise TypeError(
            f"fuzz_operator takes a primitive class, such as ops.Softmax, not {operator!r}."
        )
    require_positive(cases=cases)
    name = operator.__name__
    if catalogue.enrolled([name]) != (operator._operator,):
        raise ValueError(f"{name} has been defined again. Fuzz its latest definition.")
    splits.options(Replayed([]), options)
    campaign = Campaign(seed, (name,), ("operator",), "float32", options)
    tally = campaign.run(range(cases), stop_early=True)
    for failure in map(campaign.shrink, tally.failures):
        raise Mismatch(
            f"Case {failure.index} of seed {seed} fails. {failure.error}: "
            f"{failure.message}\n\n{failure.script}",
            operator=name,
        )
    if not tally.verdicts["checked"]:
        raise Inconclusive(
            f"None of {cases} cases of {name} showed anything: {dict(tally.verdicts)}."
        )
    if tally.confirmed and not tally.confirmed[True]:
        raise Inconclusive(
            f"Finite differences could judge the gradient of {name} in none of {cases} cases. "
            "Give it domains= where it is smooth, and where its slope is not lost in rounding."
        )
    return dict(tally.splits)
