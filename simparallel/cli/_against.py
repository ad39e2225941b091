"""`simparallel fuzz --against`: the campaign's arguments, and its report."""

from __future__ import annotations

import argparse
import os
import textwrap
from collections import Counter
from typing import Any

from rich.console import Console
from rich.table import Table

from simparallel.frameworks import known
from simparallel.frameworks.campaign import Campaign, Failure, Tally
from simparallel.frameworks.drawing import Scope
from simparallel.host.text import printable_lines

_CRASHES_SHOWN = 5


def campaign_of(
    arguments: argparse.Namespace, operators: tuple[str, ...] | None, dtype: Any
) -> Campaign:
    if arguments.rules or arguments.kind == "illegal":
        raise ValueError("--rules and --kind illegal are for our own engine, not for --against.")
    if arguments.json and arguments.known and arguments.json.resolve() == arguments.known.resolve():
        raise ValueError("--json would overwrite the --known FILE. Give it another name.")
    if arguments.remember and not (arguments.known and arguments.known.parent.is_dir()):
        raise ValueError("--remember needs --known FILE, in a folder that exists.")
    causes: frozenset[str] = frozenset()
    if arguments.known and (arguments.known.exists() or not arguments.remember):
        causes = known.read(arguments.known)
    # For the framework's processes: some of torch's examples come in the order of a set.
    os.environ.setdefault("PYTHONHASHSEED", "0")
    scope = Scope(arguments.against, operators, arguments.kind, arguments.devices, dtype)
    return Campaign(scope, arguments.seed, causes, arguments.jobs)


def counts(campaign: Campaign, tally: Tally, shrunk: list[Failure]) -> dict[str, Any]:
    """For the JSON file. A failure that has been shrunk stands there in its simplest form."""
    simplest = {failure.index: failure for failure in shrunk}
    return vars(tally) | {
        "against": campaign.framework.version(),
        "confirmed": {},  # by finite differences, which only our own gradients are held to
        "failures": [simplest.get(x.index, x).record for x in tally.failures],
        "crashes": [x.record for x in tally.crashes],
    }


def show_coverage(tally: Tally, console: Console) -> None:
    table = Table("compared with", "cases")
    for counter in (tally.splits, tally.features, tally.collectives):
        for name, count in sorted(counter.items()):
            table.add_row(name, str(count))
    console.print(table)
    console.print(f"Results of {len(tally.operators)} operators were compared.")
    last_words = Counter(x.examined.outcome.message.split("] ")[-1] for x in tally.crashes)
    for words, count in last_words.most_common(_CRASHES_SHOWN):
        console.print(printable_lines(f"{count} crashed: {textwrap.shorten(words, 160)}"))


def show_failure(campaign: Campaign, failure: Failure, count: int, console: Console) -> None:
    _, outcome, cause = failure.examined
    console.print(f"\n{cause}", style="bold red")
    others = f", and {count - 1} more for this cause" if count > 1 else ""
    console.print(f"Case {failure.index} of seed {campaign.seed} fails{others}.")
    console.print(f"Mismatch: {outcome.message}\n", style="red")
    console.print(failure.script)


def show_summary(campaign: Campaign, tally: Tally, console: Console) -> None:
    verdicts = ", ".join(f"{count} {name}" for name, count in tally.verdicts.most_common())
    causes = f" Causes: {len(tally.by_cause())}." if tally.failures else ""
    console.print(
        f"{tally.cases} cases on {campaign.framework.version()}: {verdicts}.{causes}",
        style="bold red" if tally.failures else "bold green",
    )
