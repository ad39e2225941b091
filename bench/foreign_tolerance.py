"""The verdicts of assert_shards on right and on faulty code: python -m bench.foreign_tolerance

Each case is run in four dtypes, with `expected` as an array and as a function.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import simparallel as sp

RANKS, SEEDS = 8, 100
LAYOUT = sp.Mesh(tp=RANKS).layout(None, None)
DTYPES = (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)


class Case(NamedTuple):
    result: Any
    function: Callable[..., Any]
    inputs: tuple[Any, ...]


def layer(x: Any, w: Any, fault: str = "") -> Any:
    """A row-parallel layer. Each rank's product is rounded to the dtype, as is each addition."""
    wide = np.result_type(x, np.float32)
    left = x.astype(wide)
    if fault == "product":
        left[:, 0] = 0
    pairs = zip(np.split(left, RANKS, 1), np.split(w.astype(wide), RANKS))
    terms = [(a @ b).astype(x.dtype) for a, b in pairs]
    if fault == "rank":
        del terms[0]
    return sum(terms[1:], terms[0])


def layers(dtype: Any, seed: int, fault: str = "") -> Iterator[Case]:
    for scale, k in itertools.product((1e-4, 1, 30), (16, 64, 256, 1024)):
        rng = np.random.default_rng([seed, k])
        x = (scale * rng.standard_normal((8, k))).astype(dtype)
        w = rng.standard_normal((k, 8)).astype(dtype)
        yield Case(layer(x, w, fault), np.matmul, (x, w))


def network(product: Callable[[Any, Any], Any], x: Any, *weights: Any) -> Any:
    for w in weights:
        x = x + product(np.tanh(x), w)
    return x


def deep(dtype: Any, seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((8, 64)).astype(dtype)
    weights = (rng.standard_normal((48, 64, 64)) / 8).astype(dtype)
    yield Case(network(layer, x, *weights), partial(network, np.matmul), (x, *weights))


def long_sum(dtype: Any, seed: int) -> Iterator[Case]:
    """Each rank adds 1,024 terms one by one, in the dtype."""
    terms = np.random.default_rng(seed).standard_normal((RANKS, 1024, 4, 4)).astype(dtype)
    sums = np.add.accumulate(terms, 1, dtype)[:, -1]
    yield Case(sum(sums[1:], sums[0]), lambda terms: terms.sum((0, 1)), (terms,))


def halved(dtype: Any, seed: int, part: str) -> Iterator[Case]:
    """A part of a layer's result is as small as the others' rounding, and is then halved."""
    rng = np.random.default_rng(seed)
    x, w = (rng.standard_normal(shape).astype(dtype) for shape in ((16, 64), (64, 16)))
    where: Any = {"row": np.s_[3], "column": np.s_[:, 3], "block": np.s_[3:7, 5:9]}[part]
    gain = np.ones((16, 16), dtype)
    gain[where] = float(ml_dtypes.finfo(dtype).eps) ** 0.9
    result = layer(x, w) * gain
    result[where] /= 2
    yield Case(result, lambda x, w, gain: x @ w * gain, (x, w, gain))


def small_parts(dtype: Any, seed: int) -> Iterator[Case]:
    for part in ("row", "column", "block"):
        yield from halved(dtype, seed, part)


KINDS: dict[str, Callable[[Any, int], Iterator[Case]]] = {
    "right: one layer": layers,
    "right: 48 layers": deep,
    "right: long sums": long_sum,
    "wrong: a rank's term dropped": partial(layers, fault="rank"),
    "wrong: one product dropped": partial(layers, fault="product"),
    "wrong: a small part halved": small_parts,
}


def verdict(case: Case, form: str) -> str:
    shards = [case.result] * RANKS
    try:
        if form == "function":
            sp.assert_shards(shards, case.function, LAYOUT, inputs=case.inputs)
        else:
            sp.assert_shards(shards, case.function(*[x.astype(float) for x in case.inputs]), LAYOUT)
    except (sp.Mismatch, sp.Inconclusive) as error:
        return type(error).__name__
    return "pass"


def main(seeds: int = SEEDS) -> None:
    print("case, dtype, then pass / Inconclusive / Mismatch with an array and with a function")
    for (kind, cases), dtype in itertools.product(KINDS.items(), DTYPES):
        counts = {"array": Counter[str](), "function": Counter[str]()}
        for seed in range(seeds):
            for case, form in itertools.product(cases(dtype, seed), counts):
                counts[form][verdict(case, form)] += 1
        cells = [f"{c['pass']} / {c['Inconclusive']} / {c['Mismatch']}" for c in counts.values()]
        print(kind, np.dtype(dtype), *cells, sep=", ", flush=True)


if __name__ == "__main__":
    main()
