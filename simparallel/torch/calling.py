"""The calls for tests. They import torch only when they are made."""

from __future__ import annotations

import gc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from simparallel.arguments import at_least, one_of
from simparallel.errors import RankError, Unsupported
from simparallel.host import collector
from simparallel.host.clock import off_the_clock
from simparallel.layout import Layout
from simparallel.ranks.forked.host import TIME_LIMIT
from simparallel.torch.verdict import Verdict, of_outcomes
from simparallel.torch.world import World

Result = TypeVar("Result")
_BACKENDS = ("nccl", "gloo")


def require_torch() -> None:
    for name in ("torch", "ml_dtypes", "xxhash"):
        if importlib.util.find_spec(name) is None:
            raise Unsupported(
                f"PyTorch programs need {name}. Install it with: pip install 'simparallel[torch]'"
            )


def import_torch() -> None:
    """Import all that the ranks share, for a command that will fork them and end.

    Torch's objects live for ever. Collecting among them takes a third of the import, and leaves
    holes in pages, which every rank would copy when it filled them.
    """
    require_torch()
    if "torch" not in sys.modules:
        with collector.paused():
            importlib.import_module("simparallel.torch.rank")
            gc.freeze()


@off_the_clock()
def run(
    function: Callable[..., Result],
    ranks: int,
    *,
    backend: str = "gloo",
    timeout: float = TIME_LIMIT,
) -> list[Result]:
    """Each rank's result of `function()`, or of `function(rank)` if it takes an argument.

    The default process group is ready, under the rules of `backend`, unless the function makes its
    own. The lowest failing rank's error is raised here; a fault of communication is a
    `CollectiveError`. A rank may run for `timeout` seconds without a call.
    """
    require_torch()
    from simparallel.torch import functions, launch

    one_of("backend", backend, _BACKENDS)
    outcome = launch.run_ranks(
        functions.program(function, backend), launch.Launch(World(ranks), timeout)
    )
    if outcome.error:
        _raise(outcome.error)
    return outcome.results


@off_the_clock()
def check(
    whole: Callable[..., Any],
    sharded: Callable[..., Any],
    *inputs: Any,
    ranks: int,
    layouts: Sequence[Layout | None] | None = None,
    output: Layout | None = None,
    loss: Callable[[Any], Any] | None = None,
    optimizer: Callable[[Any], Any] | None = None,
    steps: int = 1,
    backend: str = "gloo",
    timeout: float = TIME_LIMIT,
) -> Verdict:
    """Compare the module that `sharded()` builds on each rank with the one that `whole()` builds.

    Both are built under one seed and called on `inputs`, which a rank gets whole, or cut by their
    `layouts`. A rank's output is whole, a DTensor, or laid out as `output` says. The outputs, the
    gradients of parameters and of inputs that require one, and the updates are compared.

    The gradient of the output is random, unless `loss(output)` is given: use a mean for data
    parallelism, and the inputs' gradients are then left out. `optimizer(parameters)` is SGD with
    momentum by default. Dropout is off.
    Raises `Mismatch`, `CollectiveError` or `Inconclusive`.
    """
    require_torch()
    from simparallel.torch import launch, modules
    from simparallel.torch.twin.checking import Check

    at_least("ranks", ranks, 2)
    at_least("steps", steps, 1)
    one_of("backend", backend, _BACKENDS)
    trial = modules.Trial(inputs, ranks, layouts, output, loss, optimizer, steps, backend)
    checker = Check(same_program=False, dropout=False)
    outcome = checker(
        trial.on_rank(sharded), trial.on_twin(whole), launch.Launch(World(ranks), timeout)
    )
    verdict = of_outcomes([outcome])
    if verdict.error:
        _raise(verdict.error)
    return verdict


def _raise(error: Exception) -> NoReturn:
    """A rank's own exception, with the report as a note."""
    if not isinstance(error, RankError) or error.error is None:
        raise error
    error.error.__notes__ = [*getattr(error.error, "__notes__", ()), str(error)]
    raise error.error from None
