"""Injects every kind of bus fault into generated cases, and counts how many `sp.check` catches.

    python tools/bus_faults.py [--cases 1000] [--seed 0]

The exit status is 1 if a fault that changes any bit passes, or is blamed on another operator.
"""

from __future__ import annotations

import argparse
import random
import sys
from collections import Counter
from collections.abc import Sequence

from simparallel import Mismatch
from simparallel.bus.faults import FAULTS, inject_fault
from simparallel.testing.campaign import Campaign
from simparallel.testing.cases import Case
from simparallel.testing.cases.case import attempt

FATES = ("pinned", "misplaced", "missed", "harmless")


def fate(case: Case, fault: str, rng: random.Random) -> str | None:
    """What comes of the fault at a random collective; None if the case has none for it.

    It is "harmless" if every rank got the same bits anyway, as when two replicas are swapped.
    """
    with inject_fault(fault, nth=sys.maxsize) as census:
        attempt(case)
    if not census.met:
        return None
    nth = rng.randrange(census.met)
    try:
        with inject_fault(fault, nth=nth) as injection:
            attempt(case)
    except Mismatch as error:
        event = injection.event
        pinned = event and (error.operator, error.phase) == (event.operator, event.phase)
        return "pinned" if pinned else "misplaced"
    return "missed" if injection.changed else "harmless"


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
