"""False alarms and missed faults of the foreign tolerance: python -m bench.foreign_tolerance

One row-parallel layer on 8 ranks. Its faults drop one rank's term, or one of the k products.
"""

from __future__ import annotations

import itertools
from typing import Any

import ml_dtypes
import numpy as np

import simparallel as sp

RANKS, SEEDS = 8, 100
LAYOUT = sp.Mesh(tp=RANKS).layout(None, None)


def layer(x: Any, w: Any, fault: str) -> Any:
    """Each rank's product is rounded to the dtype, and so is each step of their sum."""
    wide = np.result_type(x, np.float32)
    left = x.astype(wide)
    left[:, 0] *= fault != "product"
    pairs = zip(np.split(left, RANKS, 1), np.split(w.astype(wide), RANKS))
    terms = [(a @ b).astype(x.dtype) for a, b in pairs][fault == "rank" :]
    return sum(terms[1:], terms[0])


def passes(result: Any, expected: Any, **options: Any) -> bool:
    try:
        sp.assert_shards([result] * RANKS, expected, LAYOUT, **options)
    except (sp.Mismatch, sp.Inconclusive):
        return False
    return True


def main() -> None:
    print("dtype, expected as, runs, false alarms, missed a rank's term, missed one product")
    for dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16):
        verdicts: dict[str, list[list[bool]]] = {"array": [], "function": []}
        for seed, scale, k in itertools.product(range(SEEDS), (1e-4, 1, 30), (16, 64, 256, 1024)):
            rng = np.random.default_rng([seed, k])
            x = (scale * rng.standard_normal((8, k))).astype(dtype)
            w = rng.standard_normal((k, 8)).astype(dtype)
            results = [layer(x, w, fault) for fault in ("", "rank", "product")]
            whole = x.astype(float) @ w.astype(float)
            verdicts["array"].append([passes(y, whole) for y in results])
            verdicts["function"].append([passes(y, np.matmul, inputs=(x, w)) for y in results])
        for form, rows in verdicts.items():
            right, *missed = np.sum(rows, axis=0)
            print(np.dtype(dtype), form, len(rows), len(rows) - right, *missed, sep=", ")


if __name__ == "__main__":
    main()
