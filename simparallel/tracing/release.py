"""Which release of MindSpore this process follows. `compat.releases` has the table of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Release:
    """Each default is MindSpore 1.7's, which programs that import simparallel itself follow."""

    # As verdicts name it. It is empty unless `mindspore` has been imported.
    name: str = ""
    version: str = "1.7.0"
    rules: str = "mindspore"
    # The options of the contexts whose defaults differ.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The methods of Tensor that it adds or replaces.
    methods: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # By module of `mindspore`, the modules whose `__all__` add to its names or replace them.
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # A cell is sharded without `set_auto_parallel`.
    shards_every_graph: bool = False
    # A script that runs once gets the first rank's results, and not those of all ranks joined.
    results_per_rank: bool = False
    # `compile` takes one rank's inputs, as a call does.
    compiles_per_rank: bool = False
    # A cell's `bprop` leaves its parameters no gradient, unless they are its `internal_params`.
    bprop_stops_parameters: bool = False
    # In graph mode, a graph that is sharded by strategies can have no DistributedGradReducer.
    refuses_needless_reducer: bool = False
    # Within a cell that has a strategy, operators without one follow their operands.
    strategies_spread: bool = False
    # Line by line, the gradient of a weight that does not require one is zero.
    freezes_line_by_line: bool = False
    # An optimizer's `get_lr` also counts the update.
    get_lr_counts: bool = True


OWN = current = Release()

# Whether the code being traced is one that MindSpore would compile, and not run line by line.
compiled = ContextVar("compiled", default=False)


@contextmanager
def compiling(*, when: bool = True) -> Iterator[None]:
    token = compiled.set(when or compiled.get())
    try:
        yield
    finally:
        compiled.reset(token)


def replaceable(method: F) -> F:
    """A method of Tensor in whose place a release may have its own."""

    @wraps(method)
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return current.methods.get(method.__name__, method)(*args, **kwargs)

    return chosen  # type: ignore[return-value]
