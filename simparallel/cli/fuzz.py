"""Check generated operators and networks under random strategies.

With --against, check whether sharding changes the results of DTensor's or JAX's operators.
A failure is shrunk and printed as a script, and the exit status is 1. If no case showed anything,
it is 3.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import textwrap
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from simparallel.arguments import require_positive
from simparallel.bus import processes
from simparallel.bus.bus import KINDS as COLLECTIVES
from simparallel.cli import _against
from simparallel.errors import Inconclusive, Unsupported
from simparallel.frameworks import campaign as frameworks
from simparallel.frameworks import known
from simparallel.frameworks.framework import FRAMEWORKS
from simparallel.host.files import write_atomically
from simparallel.planner.settings import BUSES, RULEBOOKS
from simparallel.testing import workers
from simparallel.testing.campaign import KINDS, Campaign, Failure, Tally
from simparallel.testing.cases import catalogue, splits
from simparallel.testing.cases.draws import Replayed
from simparallel.testing.coverage import FEATURES, SPLIT_KINDS

FORMAT_VERSION = 1
_CHUNK = 20


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--against", choices=FRAMEWORKS, help="fuzz this framework (default: our own engine)")
    add("--cases", type=int, default=1000, metavar="N", help="how many (default: 1000)")
    add("--seed", type=int, default=0, metavar="S", help="the same seed gives the same cases")
    add("--rules", choices=RULEBOOKS, help="one rulebook (default: each in turn)")
    add("--devices", type=int, metavar="N", help="one device count (default: drawn for each case)")
    add("--operators", metavar="A,B", help="only these operators")
    add("--kind", choices=KINDS, help="only single operators, networks or illegal strategies")
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="run in this precision (default: mostly float64)",
    )
    add("--jobs", type=int, metavar="J", help="processes (default: one a core, up to 8)")
    add("--bus", choices=BUSES, default="simulated", help="mpi: deal the cases to MPI's processes")
    add("--keep-going", action="store_true", help="run all cases, and show each kind of failure")
    add("--json", type=Path, metavar="FILE", help="write the counts and the failures to FILE")
    add("--known", type=Path, metavar="FILE", help="with --against: causes that are no failures")
    add("--remember", action="store_true", help="add the causes that are found to the --known FILE")


def run(arguments: argparse.Namespace, console: Console) -> int:
    if arguments.jobs is None:
        arguments.jobs = 1 if arguments.bus == "mpi" else workers.worthwhile(arguments.cases)
    require_positive(cases=arguments.cases, jobs=arguments.jobs)
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        raise ValueError(f"--json cannot write a file at {arguments.json}.")
    if arguments.bus == "mpi":
        if arguments.jobs > 1:
            raise ValueError("With --bus mpi, mpiexec -n sets the processes: leave out --jobs.")
        console.quiet = processes.world().index > 0
    if arguments.against:
        return _run_against(arguments, console)
    if arguments.known or arguments.remember:
        raise ValueError("--known and --remember need --against.")
    campaign = _campaign(arguments)
    with closing(_parts(campaign, arguments, console)) as parts:
        tally = sum(parts, Tally())
    if console.quiet:  # the first process reports for all
        return 0
    _show_coverage(campaign, tally, console)
    if arguments.json:
        failures = [dataclasses.asdict(failure) for failure in tally.failures]
        _save(arguments, tally.cases, vars(tally) | {"failures": failures})
    for failure in _distinct(tally.failures):
        with console.status("shrinking"):
            shrunk = campaign.shrink(failure)
        console.print(f"\nCase {failure.index} of seed {campaign.seed} fails.", style="bold red")
        console.print(f"{shrunk.error}: {shrunk.message}\n", style="red")
        console.print(shrunk.script)
    if tally.failures:
        return 1
    if not tally.verdicts["refused" if arguments.kind == "illegal" else "checked"]:
        raise Inconclusive(f"None of {tally.cases} cases showed anything. Run more, or others.")
    return 0


def _run_against(arguments: argparse.Namespace, console: Console) -> int:
    tally, shrunk = frameworks.Tally(), list[frameworks.Failure]()

    def save() -> None:
        if arguments.json and not console.quiet:
            _save(arguments, tally.cases, _against.counts(campaign, tally, shrunk))

    with _against.campaign_of(arguments, _operators(arguments), _dtype(arguments)) as campaign:
        campaign.require_operators()
        campaign.callback(save)
        with closing(_parts(campaign, arguments, console)) as parts:
            for part in parts:
                tally += part
                if part.failures:  # so that a campaign that is killed has not run in vain
                    save()
        if console.quiet:
            return 0
        _against.show_coverage(tally, console)
        groups = tally.by_cause()
        if arguments.remember:
            known.add(arguments.known, groups)
        pool = ThreadPoolExecutor(arguments.jobs)
        campaign.callback(pool.shutdown, cancel_futures=True)
        for failure in pool.map(campaign.shrink, groups.values()):
            shrunk.append(failure)
            _against.show_failure(campaign, failure, len(groups[failure.examined.cause]), console)
        _against.show_summary(campaign, tally, console)
    if tally.failures:
        if tally.cases < arguments.cases:
            console.print("It stopped at the first failure. --keep-going runs all cases.")
        return 1
    if not tally.verdicts["checked"]:
        raise Inconclusive(f"None of {tally.cases} cases showed anything. Run more, or others.")
    return 0


def _parts(
    campaign: Any, arguments: argparse.Namespace, console: Console
) -> Generator[Any, None, None]:
    """The tally of each chunk of cases, while the progress is shown."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar, closing(_chunks(campaign, arguments)) as chunks:
        task, done = bar.add_task("checking", total=arguments.cases), 0
        for part in chunks:
            yield part
            done += part.cases
            bar.update(task, completed=done)
            if not console.is_terminal and done % 1000 == 0 and done < arguments.cases:
                console.print(f"{done} of {arguments.cases} cases")
            if part.failures and not arguments.keep_going:
                break


def _operators(arguments: argparse.Namespace) -> tuple[str, ...] | None:
    if arguments.operators is None:
        return None
    return tuple(name.strip() for name in arguments.operators.split(",") if name.strip())


def _dtype(arguments: argparse.Namespace) -> Any:
    if arguments.dtype != "bfloat16":
        return arguments.dtype
    try:
        from ml_dtypes import bfloat16
    except ImportError:
        raise Unsupported("bfloat16 needs the package ml_dtypes.") from None
    return bfloat16


def _campaign(arguments: argparse.Namespace) -> Campaign:
    """The campaign. Mistakes in the arguments are raised here, and not as failing cases."""
    names = _operators(arguments)
    kinds = catalogue.enrolled(names)
    if arguments.kind == "illegal" and all(kind.follows for kind in kinds):
        raise ValueError("These operators take no strategy, so they have no illegal one.")
    options = {"rules": arguments.rules, "devices": arguments.devices}
    options = {key: value for key, value in options.items() if value is not None}
    splits.options(Replayed([]), options)
    if arguments.dtype:
        options["precision"] = "native"
    chosen = (arguments.kind,) if arguments.kind else KINDS
    return Campaign(arguments.seed, names, chosen, _dtype(arguments), options)


def _chunks(campaign: Any, arguments: argparse.Namespace) -> Any:
    """Tallies in the order of the cases, so that the result does not depend on the jobs."""
    cases = range(arguments.cases)
    chunks: Iterator[range] = (cases[start : start + _CHUNK] for start in cases[::_CHUNK])
    work = partial(campaign.run, stop_early=not arguments.keep_going)
    if arguments.bus == "mpi":
        world = processes.world()
        while dealt := list(itertools.islice(chunks, world.count)):
            mine = work(dealt[world.index]) if world.index < len(dealt) else None
            yield from world.gather(mine)[: len(dealt)]
        return
    if arguments.jobs == 1:
        yield from map(work, chunks)
        return
    if arguments.against:  # it has processes of its own, for which these threads only wait
        pool = ThreadPoolExecutor(arguments.jobs)
        try:
            yield from pool.map(work, chunks)
        finally:
            pool.shutdown(cancel_futures=True)
        return
    try:
        with workers.pool(arguments.jobs) as forked:
            yield from forked.map(work, chunks)
    except BrokenProcessPool:
        raise OSError("A worker process died. Run with --jobs 1 to see where.") from None


def _distinct(failures: list[Failure]) -> list[Failure]:
    """The first failure of each error in each type of operator."""
    first: dict[tuple[str, str], Failure] = {}
    for failure in failures:
        where = failure.operator.rpartition("_")[0] or failure.message.splitlines()[-1][:24]
        first.setdefault((failure.error, where), failure)
    return list(first.values())


def _show_coverage(campaign: Campaign, tally: Tally, console: Console) -> None:
    for title, names, counts in (
        ("collective", COLLECTIVES, tally.collectives),
        ("kind of split", SPLIT_KINDS, tally.splits),
        ("kind of case", FEATURES, tally.features),
    ):
        table = Table(title, "cases")
        for name in names:
            table.add_row(name, str(counts[name]))
        console.print(table)
    reached = ", ".join(f"{name}\0{count}" for name, count in sorted(tally.operators.items()))
    lines = textwrap.fill(f"Cases by operator: {reached or 'none'}", console.width)
    console.print(lines.replace("\0", " "))
    wanted = {kind.__name__ for kind in catalogue.enrolled(campaign.operators)}
    if campaign.kinds != ("illegal",) and (missed := sorted(wanted - set(tally.operators))):
        console.print(textwrap.fill(f"Not reached: {', '.join(missed)}", console.width))
    if tally.confirmed:
        console.print(
            f"Finite differences confirmed the gradients of {tally.confirmed[True]} cases, "
            f"and could not judge those of {tally.confirmed[False]}."
        )
    verdicts = ", ".join(f"{count} {name}" for name, count in tally.verdicts.most_common())
    console.print(
        f"{tally.cases} cases: {verdicts}. {tally.communicating / tally.cases:.0%} communicate.",
        style="bold red" if tally.failures else "bold green",
    )


def _save(arguments: argparse.Namespace, cases: int, counts: dict[str, Any]) -> None:
    document = {"version": FORMAT_VERSION, "seed": arguments.seed, "cases": cases, **counts}
    text = json.dumps(document, indent=1, sort_keys=True)
    write_atomically(arguments.json, f"{text}\n".encode())
