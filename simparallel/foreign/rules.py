"""The rule oracle: in which layouts may a function run on each shard, with no communication?"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simparallel.arguments import one_of
from simparallel.checking.data import is_constant
from simparallel.dtypes import wide
from simparallel.errors import Inconclusive, Mismatch, TooLarge
from simparallel.foreign.problem import outputs_of
from simparallel.host.types import Array, Shape
from simparallel.judging.copies import Held
from simparallel.judging.diagnosis import Subject
from simparallel.judging.expectation import (
    Disturb,
    Expectation,
    Results,
    kept,
    prepared,
    undisturbed,
)
from simparallel.judging.judge import Judge
from simparallel.judging.verdicts import require
from simparallel.layout import Layout
from simparallel.layout.mesh import PENDING, Mesh
from simparallel.operators.custom import without_kernels
from simparallel.sharded.array import ShardedArray, require_layout, shard
from simparallel.sharded.conversion import as_array

_TRIALS = 72
_MOST_CANDIDATES = 200_000
# What a shape is filled with, in turn. A rule that holds only for one sign, only away from ties and
# zeros, or only where the function is flat, is no rule.
_DRAWS: tuple[Callable[[np.random.Generator, Shape], Any], ...] = (
    lambda rng, shape: rng.standard_normal(shape),
    lambda rng, shape: rng.uniform(0.05, 1, shape),
    lambda rng, shape: rng.integers(-2, 3, shape).astype(float),
    lambda rng, shape: 10 * rng.standard_normal(shape),
    lambda rng, shape: -rng.uniform(0.05, 2, shape),
    lambda rng, shape: rng.uniform(1, 5, shape),
    lambda rng, shape: (rng.permutation(math.prod(shape)) == 0).reshape(shape).astype(float),
    lambda rng, shape: (rng.permutation(math.prod(shape)) != 0).reshape(shape).astype(float),
    # This one finds a far clamp. It is never mixed with others, which it would drown.
    lambda rng, shape: 1e6 * rng.standard_normal(shape),
)


class ShardingRule(NamedTuple):
    """With its `inputs` in these layouts, a function of each rank's shards gives its `outputs`."""

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]

    def __str__(self) -> str:
        return " -> ".join(", ".join(map(str, side)) for side in self)


@dataclass(frozen=True)
class RuleComparison:
    """A table against the truth. It is true if no rule is wrong and none is missing.

    `wrong` maps each of the table's wrong rules to what goes wrong, `missing` lists the right rules
    that it lacks, and `right` its others.
    """

    right: tuple[ShardingRule, ...]
    wrong: dict[ShardingRule, str]
    missing: tuple[ShardingRule, ...]

    def __bool__(self) -> bool:
        return not (self.wrong or self.missing)

    def __str__(self) -> str:
        head = f"{len(self.right)} right, {len(self.wrong)} wrong, {len(self.missing)} missing"
        lines = [f"wrong: {rule}\n  {why}" for rule, why in self.wrong.items()]
        return "\n".join([head, *lines, *[f"missing: {rule}" for rule in self.missing]])


def find_rules(
    function: Callable[..., Any],
    *inputs: Any,
    mesh: Mesh,
    reductions: Sequence[str] = ("sum", "max"),
    split: str = "even",
    seed: int = 0,
) -> list[ShardingRule]:
    """Every rule under which a NumPy function is right when it runs on each shard.

    An input is a shape (a tuple), an array, or a function that draws one from a NumPy Generator.
    Each mesh axis may split any dimension, hold copies, or hold terms of one of `reductions`. The
    rule that copies everything is left out. Rules are tested on random data, not proved.
    """
    return _Oracle(function, inputs, seed).search(mesh, reductions, split)


def compare_rules(
    function: Callable[..., Any],
    *inputs: Any,
    table: Iterable[tuple[Any, Any]],
    mesh: Mesh,
    reductions: Sequence[str] = ("sum", "max"),
    split: str = "even",
    seed: int = 0,
) -> RuleComparison:
    """Test a framework's `table` of (input layouts, output layouts) against `find_rules`."""
    oracle = _Oracle(function, inputs, seed)
    rules = [oracle.rule_of(entry) for entry in table]
    claimed = {rule: oracle.objection(rule) for rule in rules}
    listed = {oracle.placement(rule) for rule in claimed}
    found = oracle.search(mesh, reductions, split)
    return RuleComparison(
        tuple(rule for rule, why in claimed.items() if not why),
        {rule: why for rule, why in claimed.items() if why},
        tuple(rule for rule in found if oracle.placement(rule) not in listed),
    )


class _Trial:
    """One draw of the inputs, with the right outputs."""

    def __init__(self, function: Callable[..., Any], arrays: list[Array], seed: int) -> None:
        self.function, self.arrays, self.seed = function, arrays, seed
        expectation = Expectation(self._whole(undisturbed, float64=True), self._whole, arrays)
        # A rule cannot hold where the function is undefined: terms of x / 0 add up to NaN.
        self.judges = [
            Judge(expectation, key, ignored=~np.isfinite(right))
            for key, right in expectation.values.items()
        ]
        self._shards: dict[tuple[int, Layout], ShardedArray] = {}

    def _call(self, arrays: Iterable[Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            found = outputs_of(self.function(*arrays))
        return [kept(x, f"Output {name!r}") for name, x in found.items()]

    def _whole(self, disturb: Disturb, *, float64: bool) -> Results:
        with without_kernels():
            outputs = self._call([prepared(x, disturb, float64=float64) for x in self.arrays])
        return dict(enumerate(outputs))

    def local(self, layouts: Sequence[Layout]) -> list[Held] | str:
        """Each output's shards, or why the function has none."""
        inputs, found = [], {}
        for index, layout in enumerate(layouts):
            if (index, layout) not in self._shards:
                cut = shard(self.arrays[index], layout, seed=self.seed + index)
                self._shards[index, layout] = cut
            inputs.append(self._shards[index, layout])
        for rank in layouts[0].ranks:
            try:
                found[rank] = self._call(x.shard(rank).copy() for x in inputs)
            except Exception as error:  # any function may refuse shards that do not fit together
                return f"On rank {rank} the function raises {type(error).__name__}: {error}"
            if len(found[rank]) != len(self.judges):
                return f"On rank {rank} the function has {len(found[rank])} outputs."
        return [
            {rank: outputs[index] for rank, outputs in found.items()}
            for index in range(len(self.judges))
        ]


class _Oracle:
    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], seed: int) -> None:
        if not callable(function) or not inputs:
            raise TypeError("Give a function, and then a shape or an array for each of its inputs.")
        rng = np.random.default_rng(seed)
        self.trials = []
        for number in range(_TRIALS):
            # In every other round all inputs are drawn alike, and else each in its own way.
            alike = number // len(_DRAWS) % 2 == 0
            ways = [number if alike else int(rng.integers(len(_DRAWS) - 1)) for _ in inputs]
            arrays = [_draw(x, i, way, rng) for i, (x, way) in enumerate(zip(inputs, ways))]
            try:
                self.trials.append(_Trial(function, arrays, int(rng.integers(1 << 32))))
            except np.linalg.LinAlgError:  # a draw of zeros and ones is often singular
                if not number:
                    raise
        shapes = {
            (tuple(x.shape for x in t.arrays), tuple(j.expected.shape for j in t.judges))
            for t in self.trials
        }
        if len(shapes) > 1:
            raise ValueError("The shapes of the inputs or the outputs change from draw to draw.")
        self.shapes: tuple[tuple[Shape, ...], tuple[Shape, ...]] = shapes.pop()
        if not self.shapes[1]:
            raise Inconclusive("The function has no outputs, so every rule would hold.")
        if all(not x.size or is_constant(x) for trial in self.trials for x in trial.arrays):
            raise Inconclusive(
                "Every input is constant, and among equal values wrong rules hold too. Give "
                "shapes, or random arrays."
            )
        for index in range(len(self.shapes[1])):
            found = [t.judges[index].expected.astype(float) for t in self.trials]
            if not any((np.isfinite(x) & (x != 0)).any() for x in found):
                raise Inconclusive(f"Output {index} is always zero, infinite or NaN.")

    def search(self, mesh: Mesh, reductions: Sequence[str], split: str) -> list[ShardingRule]:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a Mesh, not {mesh!r}.")
        reductions = [reductions] if isinstance(reductions, str) else list(reductions)
        for reduction in reductions:
            one_of("Each of reductions", reduction, PENDING)
        first = self.trials[0]
        ins, outs = (
            [list(_layouts(mesh, x, reductions, split)) for x in side]
            for side in (first.arrays, [judge.expected for judge in first.judges])
        )
        if (count := math.prod(map(len, ins))) > _MOST_CANDIDATES:
            raise TooLarge(
                f"The inputs have {count} combinations of layouts on {mesh}. Use fewer axes or "
                "reductions: a rule of several axes is usually one rule for each."
            )
        if count == 1:
            raise Inconclusive(
                f"On {mesh} these inputs can only be copied, so there is no rule to test. Use an "
                "axis of several ranks, and sizes that it divides."
            )
        rules = []
        for layouts in itertools.product(*ins):
            if all(layout.copies == mesh.size for layout in layouts):
                continue
            rules += [ShardingRule(layouts, found) for found in self._outcomes(layouts, outs)]
        return rules

    def _outcomes(
        self, layouts: Sequence[Layout], candidates: list[list[Layout]]
    ) -> Iterable[tuple[Layout, ...]]:
        """The choices among each output's candidates that are right in every trial."""
        for trial in self.trials:
            if isinstance(local := trial.local(layouts), str):
                return []
            candidates = [
                [layout for layout in own if judge.agrees(held, layout)]
                for judge, held, own in zip(trial.judges, local, candidates)
            ]
            if not all(candidates):
                return []
        return itertools.product(*[_plain(own) for own in candidates])

    def rule_of(self, entry: Any) -> ShardingRule:
        if not isinstance(entry, tuple | list) or len(entry) != 2:
            raise TypeError(f"A rule is a pair (input layouts, output layouts), not {entry!r}.")
        rule = ShardingRule(*[tuple(outputs_of(side).values()) for side in entry])
        for side, layouts, shapes in zip(("input", "output"), rule, self.shapes):
            if len(layouts) != len(shapes):
                raise ValueError(f"The rule {rule} must have {len(shapes)} {side} layouts.")
            for index, (layout, shape) in enumerate(zip(layouts, shapes)):
                require_layout(layout, f"A rule's {side}")
                layout.require_fit(shape, f"{side} {index}")
                if set(layout.ranks) != set(rule.inputs[0].ranks):
                    raise ValueError(f"The layouts of the rule {rule} lie on different ranks.")
        return rule

    def placement(self, rule: ShardingRule) -> tuple[Any, ...]:
        """What a rule comes to on these shapes, whatever convention names it."""
        return tuple(
            (
                layout.ranks,
                layout.dims,
                layout.partial,
                layout.reduction,
                *[tuple(map(tuple, layout.indices(*dim))) for dim in enumerate(shape)],
            )
            for layouts, shapes in zip(rule, self.shapes)
            for layout, shape in zip(layouts, shapes)
        )

    def objection(self, rule: ShardingRule) -> str:
        for trial in self.trials:
            if isinstance(local := trial.local(rule.inputs), str):
                return local
            try:
                for index, (judge, held) in enumerate(zip(trial.judges, local)):
                    require(judge, held, rule.outputs[index], Subject(f"Output {index}"))
            except Mismatch as error:
                return str(error)
        return ""


def _draw(item: Any, index: int, way: int, rng: np.random.Generator) -> Array:
    if isinstance(item, tuple):
        if not all(isinstance(size, int | np.integer) and size > 0 for size in item):
            raise ValueError(f"Input {index} is a tuple, so it must be a shape, not {item!r}.")
        return np.asarray(_DRAWS[way % len(_DRAWS)](rng, item))
    if isinstance(item, list) and item and all(type(size) is int and size > 0 for size in item):
        raise TypeError(f"Input {index} is {item}: give a shape as a tuple, or values as an array.")
    return wide(as_array(item(rng) if callable(item) else item, f"Input {index}"))


def _layouts(mesh: Mesh, like: Array, reductions: Sequence[str], split: str) -> Iterator[Layout]:
    """Every layout that fits an array: each axis copies, splits a dimension or holds terms."""
    names = [name for name, size in mesh.shape.items() if size > 1]
    usable = [r for r in reductions if like.dtype.kind != "b" or r in ("max", "min")]
    for roles in itertools.product([None, *range(like.ndim), "partial"], repeat=len(names)):
        partial = [name for name, role in zip(names, roles) if role == "partial"]
        dims = [[name for name, role in zip(names, roles) if role == d] for d in range(like.ndim)]
        for order in itertools.product(*map(itertools.permutations, dims)):
            for reduction in dict.fromkeys(usable) if partial else ["sum"]:
                layout = mesh.layout(*order, partial=partial, reduction=reduction, split=split)
                if split != "even" or not np.remainder(like.shape, layout.splits).any():
                    yield layout


def _plain(layouts: list[Layout]) -> list[Layout]:
    """Copies are also terms of their own maximum or mean. Keep the layout that says most."""

    def implied(layout: Layout, by: Layout) -> bool:
        return (
            layout.reduction in ("max", "min", "mean")
            and by.dims == layout.dims
            and set(by.partial) < set(layout.partial)
            and (not by.partial or by.reduction == layout.reduction)
        )

    return [x for x in layouts if not any(implied(x, other) for other in layouts)]
