"""The fuzzer for test suites: a Hypothesis strategy of cases, and the check of one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from simparallel.arguments import one_of
from simparallel.errors import Mismatch
from simparallel.frameworks import isolation
from simparallel.frameworks import known as known_file
from simparallel.frameworks.case import Case, Operand, Placing
from simparallel.frameworks.drawing import DEVICES, Invalid, Scope, draw_case, selected
from simparallel.frameworks.examiner import Examiner, SeparateRanks
from simparallel.frameworks.framework import FRAMEWORKS, Catalogue, Crashed
from simparallel.frameworks.own import OwnFunction
from simparallel.layout.mesh import Mesh
from simparallel.testing.cases.draws import Source

__all__ = ["Case", "cases", "check"]


class _Drawn(Source):
    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def below(self, count: int) -> int:
        return self._draw(st.sampled_from(range(count)))


def cases(
    against: str,
    function: Callable[..., Any] | None = None,
    *examples: Any,
    operators: Iterable[str] | None = None,
    devices: int | None = None,
    dtype: Any = np.float64,
) -> st.SearchStrategy[Case]:
    """Cases of your `function` on "dtensor" or "jax", or else of the framework's `operators`.

    `examples` are arguments that the function takes. Arrays get other values of their range, and
    other sizes that are equal wherever the examples' are. Their floats become `dtype`.
    """
    one_of("against", against, tuple(FRAMEWORKS))
    FRAMEWORKS[against].require_installed()
    if function is None and examples:
        raise TypeError("Examples of arguments need a function.")
    if isinstance(operators, str):
        operators = [operators]
    catalogue: Catalogue
    if function is None:
        catalogue = FRAMEWORKS[against].catalogue()
        names = None if operators is None else tuple(operators)
        selected(catalogue, names)
        scope = Scope(against, names, devices=devices, dtype=dtype)
    elif operators is not None:
        raise TypeError("Give either a function or operators=.")
    else:
        catalogue = own = OwnFunction(function, examples)
        scope = Scope(against, kind="operator", devices=devices, dtype=dtype, origin=own.origin)
        _require_callable(own, scope)

    @st.composite
    def drawn(draw: st.DrawFn) -> Case:
        try:
            return draw_case(_Drawn(draw), scope, catalogue)
        except Invalid:
            hypothesis.reject()

    return drawn()


def _require_callable(own: OwnFunction, scope: Scope) -> None:
    """Lets the function raise its own error for its examples, which drawing would pass over."""
    array, step = own.unvaried(scope.dtype)
    first = Operand(array, Placing.whole(array.ndim))
    case = Case(scope.against, Mesh(dp=2), first, (step,), origin=own.origin)
    if not FRAMEWORKS[scope.against].runner().outputs(case):
        raise TypeError(f"{own.origin.name} returns no array.")


def check(case: Case, known: str | os.PathLike[str] | None = None) -> None:
    """Raise Mismatch if sharding changes the case's results, or Crashed if it ends the process,
    unless the file `known` lists the cause.

    A case that shows nothing, as when the framework refuses it, is rejected: Hypothesis draws
    another in its place, and fails a test that has too few others.
    """
    __tracebackhide__ = True
    causes = frozenset() if known is None else known_file.read(known)
    examiner = _examiner(case.against, max(case.mesh.size, *DEVICES))
    reduced, outcome, cause = examiner.examine(case, causes)
    hypothesis.event(outcome.verdict)
    if outcome.verdict == "failed":
        script = examiner.script(reduced)
        raise Mismatch(f"{outcome.message}\nCause: {cause}\n\n{script}", cause=cause)
    if outcome.verdict == "crashed" and cause not in causes:
        raise Crashed(f"{outcome.message}\nCause: {cause}\n\n{examiner.script(case)}")
    if outcome.verdict not in ("checked", "known"):
        hypothesis.reject()


@functools.cache
def _examiner(against: str, devices: int) -> Examiner:
    """Its processes end with this one."""
    framework = FRAMEWORKS[against]
    isolation.preload([framework.module("runner")])
    return Examiner(framework, devices, SeparateRanks(framework))
