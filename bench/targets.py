"""What each workload must reach, against its peers and against commit 44f2ab8."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from bench.measure import Measurement

OURS, BASELINE, BASELINE_COMMIT = "simparallel", "baseline", "44f2ab8"
# How many times as fast as another contestant.
_SPEEDUPS = {
    "fresh": {"JAX": 120.0},
    "reshape": {"JAX": 1.0, BASELINE: 1.0},
    "layernorm": {"JAX": 3.0, BASELINE: 1.0},
    "halo": {"JAX": 1.3, BASELINE: 1.0},
    "resnet50": {"JAX": 2.5, "DTensor": 1.5, BASELINE: 1.0},
    "gpt": {"JAX": 1.7, "PyTorch": 1.0},
    "ranks512": {"JAX": 4.0, BASELINE: 1.0},
    "cold-demo": {BASELINE: 3.0},
    "cold-fuzz": {BASELINE: 3.0},
    "warm-fuzz": {BASELINE: 2.0},
    "check-resnet50": {BASELINE: 2.0},
}
_MOST_BYTES = {"resnet50": 5e9, "ranks4096": 4e9, "check-resnet50": 8e9}
_MOST_GROWTH = 10.0
# These may take so many times their unfused limit.
LIMITED, MOST_OVER_LIMIT = ("reshape", "layernorm", "halo", "resnet50", "ranks512"), 2.0

Medians = Mapping[tuple[str, str], Measurement]


def judged(workload: str, medians: Medians) -> Iterator[tuple[str, bool]]:
    """Each target that was measured, in words, and whether it is met."""
    ours = medians[workload, OURS]
    for peer, wanted in _SPEEDUPS.get(workload, {}).items():
        if other := medians.get((workload, peer)):
            ratio = other.seconds / ours.seconds
            yield f"{ratio:.3g}x {peer} (target {wanted:g}x)", ratio >= wanted
    if workload == "ranks4096" and (fewer := medians.get(("ranks512", OURS))):
        growth = ours.seconds / fewer.seconds
        yield f"{growth:.3g}x the time of 512 (at most {_MOST_GROWTH:g}x)", growth <= _MOST_GROWTH
    if most := _MOST_BYTES.get(workload):
        yield f"{ours.peak_bytes / 1e9:.1f} GB (under {most / 1e9:g})", ours.peak_bytes < most
