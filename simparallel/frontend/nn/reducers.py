"""Cells that combine the ranks' gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from simparallel.arguments import at_least
from simparallel.errors import StrategyError
from simparallel.frontend import context, launched
from simparallel.frontend.cell import Cell
from simparallel.frontend.communication import GlobalComm, for_comm, get_group_size
from simparallel.tracing import release
from simparallel.tracing.comm import running
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import active


def reduced(gradients: Sequence[Tensor], group: str, degree: int) -> tuple[Tensor, ...]:
    """The gradients summed over a group and divided by `degree`, if they are one rank's.

    Those of a sharded graph are the whole batch's already.
    """
    tracer, comm = active(), running.get()
    if tracer and tracer.settings.devices > 1:
        return tuple(gradients)
    if comm is None:  # the script runs once, for ranks that are all alike
        count = get_group_size(group)
        return tuple(x if count == degree else x * (count / degree) for x in gradients)
    members = for_comm(group)
    if launched.rank and members is None:
        launched.rank.line.meet("gradient reduction", _outline())
    totals = [comm.all_reduce(x, members) for x in gradients]
    return tuple(x if degree == 1 else x / degree for x in totals)


def _outline() -> str:
    """A digest of the network that has been traced, unless its data chose its branches."""
    tracer = active()
    if tracer is None or any(result.role == "guard" for result in tracer.graph.results):
        return "gradients"
    kinds = [node.kind for node in tracer.graph.nodes if node.phase == "forward"]
    return f"a network of {len(kinds)} operators, {launched.digest(kinds)}"


class DistributedGradReducer(Cell):
    """Sums gradients over a group. With `mean`, by default `gradients_mean`, it averages."""

    def __init__(
        self,
        parameters: Iterable[Parameter],
        mean: bool | None = None,
        degree: int | None = None,
        fusion_type: int = 1,
        group: str = GlobalComm.WORLD_COMM_GROUP,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.count, self.group = len(tuple(parameters)), group
        self.mean = context.get_auto_parallel_context("gradients_mean") if mean is None else mean
        self.degree = get_group_size(group) if degree is None else degree
        at_least("degree", self.degree, 1)
        settings = context._settings()
        if release.current.refuses_needless_reducer and context._compiles() and settings.partitions:
            raise StrategyError(
                f"In graph mode, {settings.mode} reduces the gradients by itself, and takes no "
                "DistributedGradReducer (rule grad-reducer).",
                rule="grad-reducer",
                operator="DistributedGradReducer",
            )

    def __call__(self, gradients: Sequence[Tensor]) -> Any:  # type: ignore[override]
        return self.construct(gradients)

    def construct(self, gradients: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if len(gradients) != self.count:
            raise ValueError(f"{self.count} gradients are needed, not {len(gradients)}.")
        return reduced(gradients, self.group, self.degree if self.mean else 1)
