"""How messages name sets of ranks."""

from __future__ import annotations

from collections.abc import Iterable

_MOST_RUNS = 8


def show_ranks(ranks: Iterable[int]) -> str:
    """Ranks, in the order given, as "rank 3" or "ranks 0-3, 6"."""
    listed = list(ranks)
    runs: list[list[int]] = []
    for rank in listed:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(parts) > _MOST_RUNS:
        parts[_MOST_RUNS:] = ["..."]
    return f"{'ranks' if len(listed) > 1 else 'rank'} {', '.join(parts)}"
