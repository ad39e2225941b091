"""Words a difference between the ranks and the twin, with `judging`'s causes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simparallel.errors import Mismatch
from simparallel.judging import diagnosis, patterns
from simparallel.judging.compare import Difference
from simparallel.torch.twin import tensors
from simparallel.torch.twin.comparing import Bound, Comparison, norm
from simparallel.torch.twin.finding import Finder
from simparallel.torch.twin.inbox import Source
from simparallel.torch.twin.records import Introduction
from simparallel.torch.twin.targets import Target

_FACTOR = re.compile(r"it is -?(?:1/)?(\d+) times the unsharded value$")
_MOST_NAMES = 5


def mismatch(
    what: str,
    comparison: Comparison,
    bound: Bound,
    step: int,
    counts: Mapping[int, str],
    *,
    cause: str = "",
    more: Sequence[str] = (),
) -> Mismatch:
    """`what` is "gradient", "update" or "value". `counts` says what else there is so many of."""
    allowed: Any = bound.element
    if (comparison.error <= allowed).all():  # no element stands out, but together they do
        allowed = bound.norm / np.sqrt(comparison.error.size)
    target, actual, expected = comparison.target, comparison.actual, comparison.expected
    ranks = comparison.ranks_off(allowed)
    wrong = ~(comparison.error <= allowed)
    cause = cause or _cause(comparison, allowed, counts)
    label, shape, places = _module_tensor(target, wrong) or (
        target.label,
        target.shape,
        slice(None),
    )
    limits = np.broadcast_to(allowed, expected.shape)
    difference = Difference(*[x[places].reshape(shape) for x in (actual, expected, limits, wrong)])
    phase = "backward" if what == "gradient" else "update"
    subject = diagnosis.Subject(
        label if label.startswith("the ") else f"the {what} of {label}",
        label.partition(" (")[0],
        phase,
        step,
    )
    error = diagnosis.of_held(subject, difference, ranks, cause, lambda _: "", f" at step {step}")
    error.args = (" ".join([str(error), *more]),)
    return error


def _cause(comparison: Comparison, allowed: Any, counts: Mapping[int, str]) -> str:
    copies = comparison.copies()
    if comparison.divided:
        found = patterns.cause_among_replicas(
            copies, comparison.expected, 2 * len(copies) * allowed
        )
        return found or "ranks that hold copies of it disagree"
    shape = comparison.target.shape
    limits = np.broadcast_to(allowed, comparison.expected.shape).reshape(shape)
    cause = patterns.cause(
        comparison.actual.reshape(shape), comparison.expected.reshape(shape), limits
    )
    if (factor := _FACTOR.match(cause)) and int(factor[1]) in counts:
        cause += f", and {factor[1]} is {counts[int(factor[1])]}"
    return cause


def _module_tensor(target: Target, wrong: Any) -> Any:
    """For an optimizer's flat copy: the module's tensor that has most of its wrong elements."""
    named = tensors.module_parameters(tensors.roots())
    if id(target.tensor) in named:
        return None
    variables, finder, best = tensors.variables(), Finder([target]), []
    for key, (name, tensor) in named.items():
        values = tensors.view(tensor) if tensors.has_memory(tensor) else np.zeros(0)
        if values.size > 1 and (values != values.flat[0]).any():
            about = Introduction(
                0, name, values.shape, values.dtype, tensors.digest(values), False, False, None
            )
            found = finder.find(Source(0, about, tensors.wide(values), None)).get(target)
            if found and wrong[found[1]].size == values.size and (count := wrong[found[1]].sum()):
                best.append((count, label(name, variables.get(key)), values.shape, found[1]))
    return max(best, key=lambda x: x[0])[1:] if best else None


def label(name: str, variable: str | None) -> str:
    """Loop variables, such as `p`, say nothing."""
    if name and variable and len(variable) > 1 and variable not in (name, "param", "parameter"):
        return f"{name} ({variable})"
    return name or variable or "a tensor in no module"


def culprit(
    failed: Sequence[Comparison], bounds: Mapping[Target, Bound]
) -> tuple[Comparison, float, list[str]]:
    """The gradient to blame, the factor that the others share, and what to say of those.

    Clipping spreads one error over every gradient as a factor. Otherwise an error spreads to the
    layers before it, so the last one that differs is nearest to the cause.
    """
    factors = [
        x.factor() for x in failed if norm(x.expected) and x.fits(x.factor(), bounds[x.target])
    ]
    common = float(np.median(factors)) if factors else 1.0
    sharing = [x for x in failed if x.fits(common, bounds[x.target])] if factors else []
    odd = [x for x in failed if x not in sharing]
    everyone = len(failed) >= len(bounds)
    if not odd and everyone and len(failed) > 1:
        largest = max(failed, key=lambda x: x.expected.size)
        return largest, 1.0, ["Every gradient is off by the same factor."]
    if odd and len(sharing) > len(odd) and everyone:
        note = f"The other gradients are {common:.4g} times theirs, as clipping would make them."
        return odd[-1], common, [note]
    blamed = failed[-1]
    siblings = [x for x in failed if _module(x.target) == _module(blamed.target)]
    blamed = max(siblings, key=lambda x: x.expected.size)
    names = [x.target.label for x in reversed(failed) if x is not blamed]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    return blamed, 1.0, [f"It also differs for {', '.join(names)}."] if names else []


def _module(target: Target) -> str:
    return target.name.rpartition(".")[0] or target.name
