"""define_operator: a user's own operator, from a sharding rule and a NumPy function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from simparallel.frontend.primitive import Primitive, primitive_for
from simparallel.operators import custom
from simparallel.operators.base import int_tuple


def define_operator(
    name: str,
    rule: str,
    function: Callable[..., Any],
    *,
    sum: str = "",
    max: str = "",
    min: str = "",
    prod: str = "",
    whole: str = "",
    sizes: Mapping[str, int] | None = None,
    gradient: Callable[..., Any] | None = None,
    kernel: Callable[..., Any] | None = None,
    positional: bool = False,
    domains: Sequence[Any] = (),
) -> type[Primitive]:
    """Define an operator, and return its primitive class, which `ops` then offers too.

    `rule` names the dimensions, as in "mk,kn->mn". `function` is the unsharded mathematics in
    NumPy. Each rank applies it, or `kernel`, to its own shards. Splitting a dimension in `sum`,
    `max`, `min` or `prod` leaves that reduction pending, and one in `whole` cannot be split.
    `gradient(*inputs, *outputs, *upstream)` returns an array or None for each input. The rest is
    described in docs/custom-operators.md.
    """
    marks = {"sum": sum, "max": max, "min": min, "prod": prod, "whole": whole}
    for keyword, marked in marks.items():
        if not isinstance(marked, str):
            raise TypeError(f"{keyword} must be a string of the rule's letters, not {marked!r}.")
    reductions = [keyword for keyword in marks if marks[keyword] and keyword != "whole"] or ["sum"]
    if len(reductions) > 1:
        raise ValueError(f"{name} mixes {' and '.join(reductions)}. Define an operator for each.")
    sizes = dict(sizes or {})
    if any(size < 1 for size in int_tuple(list(sizes.values()), "sizes")):
        raise ValueError(f"sizes must be positive, not {sizes}.")
    inputs, outputs = custom.operands(rule)
    defined = custom.Definition(
        name,
        inputs,
        outputs,
        reductions[0],
        marks[reductions[0]],
        whole,
        sizes,
        tuple(domains),
        positional,
        function,
        kernel,
        gradient,
    )
    operator: Any = custom.register(defined)
    return primitive_for(operator)
