"""How messages name sets of ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable


def show_ranks(ranks: Iterable[int]) -> str:
    """Ranks, in the order given, as "rank 3" or "ranks 0-3, 6"."""
    runs = [
        [r for _, r in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    text = ", ".join(parts[:8]) + (", ..." if len(parts) > 8 else "")
    return f"rank{'s' * (sum(map(len, runs)) > 1)} {text}"
