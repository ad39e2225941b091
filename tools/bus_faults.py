"""Injects every kind of bus fault into generated cases, and counts how many `sp.check` catches.

    python tools/bus_faults.py [--cases 1000] [--seed 0]

The exit status is 1 if a fault that changes a result passes, or is blamed on another operator.
"""

from __future__ import annotations

import argparse
import random
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from simparallel import Mismatch, Run
from simparallel.bus.faults import FAULTS, inject_fault
from simparallel.frontend.job import flatten
from simparallel.testing.campaign import Campaign
from simparallel.testing.cases import Case

FATES = ("pinned", "misplaced", "missed", "discarded", "harmless")


def fate(case: Case, fault: str, rng: random.Random) -> str | None:
    """What comes of the fault at a random collective; None if the case has none for it.

    "harmless": every rank got the same bits anyway. "discarded": no rank kept what changed.
    """
    with inject_fault(fault, nth=sys.maxsize) as census:
        clean = case.simulate(input_grads=True)
    if not census.met:
        return None
    nth = rng.randrange(census.met)
    try:
        with inject_fault(fault, nth=nth) as injection:
            case.check(derivatives=False)
    except Mismatch as error:
        event = injection.event
        pinned = event and (error.operator, error.phase) == (event.operator, event.phase)
        return "pinned" if pinned else "misplaced"
    if not injection.changed:
        return "harmless" if injection.event else None
    with inject_fault(fault, nth=nth) as again:
        faulty = case.simulate(input_grads=True)
    same = again.changed == injection.changed and _bits(faulty) == _bits(clean)
    return "discarded" if same else "missed"


def _bits(run: Run) -> list[bytes]:
    arrays: list[Any] = [*flatten([run.output, run.grads, run.params, run.input_grads])]
    held = [array for array in arrays if array is not None]
    return [array.shard(rank).tobytes() for array in held for rank in array.layout.ranks]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    campaign = Campaign(arguments.seed, kinds=("operator", "network"))
    rng, counts = random.Random(arguments.seed), Counter[tuple[str, str | None]]()
    for index in range(arguments.cases):
        case = campaign.case(index)
        for fault in FAULTS:
            found = fate(case, fault, rng)
            counts.update([(fault, found), ("all", found)])
            if found in ("misplaced", "missed"):
                print(f"case {index}: {fault} is {found}", flush=True)
    print(f"| Fault | Injected | {' | '.join(FATES).title()} |\n|" + "---|" * (len(FATES) + 2))
    for fault in (*FAULTS, "all"):
        row = [counts[fault, name] for name in FATES]
        print(f"| {fault} | {sum(row)} | {' | '.join(map(str, row))} |")
    return 1 if counts["all", "misplaced"] + counts["all", "missed"] else 0


if __name__ == "__main__":
    sys.exit(main())
