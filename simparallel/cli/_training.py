"""What every demo does: train, show the collectives, and check against the unsharded run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Table

from simparallel import api
from simparallel.bus import Event
from simparallel.checking import Report
from simparallel.host.memory import show_bytes
from simparallel.testing import workers


@dataclass(frozen=True)
class Demo:
    """A network that returns its loss, with its batch, and the options of the public calls."""

    title: str
    network: Any
    inputs: tuple[Any, ...]
    steps: int
    options: dict[str, Any] = field(default_factory=dict)


def train_and_check(build: Callable[[], Demo], steps: int | None, console: Console) -> int:
    """The check has a process of its own. It is in float64, so it compiles other kernels than the
    training does, and on a first run the two do that side by side.
    """
    with workers.pool(1) as pool:
        checking = pool.submit(_check, build)
        _train(build(), steps, console)
        with console.status("checking two steps against the unsharded run"):
            try:
                report = checking.result()
            except BrokenProcessPool:
                raise OSError("The process of the check died, perhaps out of memory.") from None
    console.print(f"Against the unsharded run, {str(report).splitlines()[0]}", style="bold green")
    for hazard in {hazard.kind: hazard for hazard in reversed(report.hazards)}.values():
        console.print(f"On real MindSpore, beware of {hazard}", style="dim")
    return 0


def _train(demo: Demo, steps: int | None, console: Console) -> None:
    console.print(demo.title, style="bold")
    simulation = api.Simulation(demo.network, *demo.inputs, **demo.options)
    steps = steps or demo.steps
    for step in range(1, steps + 1):
        with console.status(f"step {step} of {steps}"):
            run = simulation.step()
        if step in (1, steps) or step % max(1, steps // 6) == 0:
            console.print(f"step {step:>3}/{steps}  loss {float(run.output.full().mean()):.4f}")
    console.print(_collectives(run.trace))


def _check(build: Callable[[], Demo]) -> Report:
    demo = build()
    return api.check(demo.network, *demo.inputs, steps=2, **demo.options)


def _collectives(trace: Iterable[Event]) -> Table:
    counts: Counter[tuple[str, str]] = Counter()
    sizes: Counter[tuple[str, str]] = Counter()
    for event in trace:
        counts[event.phase, event.kind] += 1
        sizes[event.phase, event.kind] += event.bytes
    table = Table("phase", "collective", "calls", "moved", title="Collectives in one step")
    for key, count in counts.items():
        table.add_row(*key, str(count), show_bytes(sizes[key]))
    return table
