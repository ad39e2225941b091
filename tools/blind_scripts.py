"""Counts the faults caught and the false alarms on the torchrun scripts of blind_scripts/.

    python tools/blind_scripts.py [NAME ...]

Each script restates a public bug report. It is right as it stands, and faulty with FAULT=1.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections import Counter
from pathlib import Path

from simparallel.cli import main as simparallel

SCRIPTS = Path(__file__).with_suffix("")
VERDICTS = {0: "checked", 1: "mismatch", 2: "refused", 3: "inconclusive"}


def verdict(script: Path, *, faulty: bool) -> tuple[str, str]:
    """The verdict on one form of a script, and what the run reported."""
    os.environ["FAULT"] = "1" if faulty else "0"
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = simparallel(["run", "--ranks", "4", str(script)])
    return VERDICTS[status], " ".join(output.getvalue().split())


def main() -> int:
    scripts = [SCRIPTS / f"{name}.py" for name in sys.argv[1:]] or sorted(SCRIPTS.glob("*.py"))
    rights: Counter[str] = Counter()
    faults: Counter[str] = Counter()
    for script in scripts:
        right, complaint = verdict(script, faulty=False)
        fault, report = verdict(script, faulty=True)
        rights[right] += 1
        faults[fault] += 1
        print(f"{script.stem}: right form {right}; faulty form {fault}: {report}", flush=True)
        if right != "checked":
            print(f"    right form: {complaint}", flush=True)
    print(
        f"{faults['mismatch']} of {len(scripts)} faults caught, {faults['inconclusive']} "
        f"inconclusive. Right forms: {rights['checked']} checked, {rights['mismatch']} false "
        f"alarms, {rights['inconclusive']} inconclusive."
    )
    return 0 if faults["mismatch"] == rights["checked"] == len(scripts) else 1


if __name__ == "__main__":
    sys.exit(main())
