"""Counts the twin's false alarms on a ResNet-18 in float32 and a 12-layer GPT in bfloat16.

    python tools/torch_seeds.py [SEEDS]

Each model also runs once with a fault, to show that its measured bound can still fail.
"""

from __future__ import annotations

import contextlib
import io
import sys
from pathlib import Path

from simparallel.cli import main as simparallel

SCRIPT = str(Path(__file__).parents[1] / "bench" / "torch_scripts" / "train.py")
MODELS = ("resnet18", "gpt --layers 12 --bfloat16")


def status(words: str) -> int:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        found = simparallel(["run", "--ranks", "4", SCRIPT, "--steps", "2", *words.split()])
    print(words, "->", output.getvalue().strip().splitlines()[-1][:110] if found else 0, flush=True)
    return found


def main() -> int:
    seeds, right = range(int(sys.argv[1]) if len(sys.argv) > 1 else 20), True
    for model in MODELS:
        checked = sum(status(f"{model} --seed {seed}") == 0 for seed in seeds)
        caught = status(f"{model} --fault") == 1
        print(f"{model}: {checked} of {len(seeds)} seeds checked; the fault is caught: {caught}")
        right = right and caught and checked == len(seeds)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
