"""A Placement gives each of an operator's factors its axes of ranks; the layouts follow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping

from simparallel.graph import Rule, Window
from simparallel.graph.rule import Parts
from simparallel.layout import Axes, Axis, Layout, ways
from simparallel.layout.layout import Ranges, interned

Dims = tuple[Axes, ...]


class Placement:
    """The layouts in which an operator takes its inputs and leaves its outputs.

    `scattered` says that the pending sum of the first output is to be scattered on dimension 0.
    """

    __slots__ = ("axes", "inputs", "outputs", "ranks", "rule", "scattered", "split")

    def __init__(self, rule: Rule, axes: Mapping[str, Axes], ranks: range, split: str) -> None:
        self.rule, self.axes, self.ranks, self.split = rule, axes, ranks, split
        self.scattered = False
        self.inputs = [interned(ranks, self.dims(dims), (), "sum", split) for dims in rule.inputs]
        self.outputs = []
        reduced = [factor for factor in axes if factor in rule.reduced]
        for dims in rule.outputs:
            partial = sum([axes[factor] for factor in reduced if factor not in dims], ())
            reduction = rule.reduction if partial else "sum"
            self.outputs.append(interned(ranks, self.dims(dims), partial, reduction, split))
        for letter, tie in rule.tied.items():
            if type(tie) is Parts and tie.factor in axes:
                self._cut_at(letter, tie.ranges(self.ways(tie.factor)))

    def _cut_at(self, letter: str, ranges: Ranges) -> None:
        """Give a dimension these blocks in every operand, unless they are even anyway."""
        if len({stop - start for start, stop in ranges}) == 1:
            return
        for layouts, operands in (self.inputs, self.rule.inputs), (self.outputs, self.rule.outputs):
            for index, dims in enumerate(operands):
                if letter in dims:
                    before = layouts[index].ranges or [None] * len(dims)
                    after = tuple([ranges if d == letter else old for d, old in zip(dims, before)])
                    layouts[index] = dataclasses.replace(layouts[index], ranges=after)

    def keep_blocks(self, operand: int, layout: Layout) -> None:
        """Work on the uneven blocks in which an input lies, if that is all that differs."""
        if layout.ranges and layout.dims == self.inputs[operand].dims and not self.rule.tied:
            for letter, ranges in zip(self.rule.inputs[operand], layout.ranges):
                if ranges:
                    self._cut_at(letter, ranges)

    def settled(self, output: int) -> Layout:
        """An output's layout once its pending reduction is done."""
        layout = self.outputs[output]
        if not layout.partial:
            return layout
        if self.scattered and not output:
            return layout.with_dims((layout.dims[0] + layout.partial, *layout.dims[1:]))
        return layout.with_dims(layout.dims)

    def dims(self, letters: str) -> Dims:
        find = self.axes.get
        factors = map(self.rule.factor, letters) if self.rule.tied else letters
        return tuple([find(factor, ()) for factor in factors])

    def ways(self, factor: str) -> int:
        return ways(self.axes.get(factor, ()))

    @property
    def workers(self) -> int:
        """How many ranks do distinct work; the others repeat it."""
        return math.prod(map(ways, self.axes.values()))

    @property
    def strategy(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(map(ways, self.dims(dims))) for dims in self.rule.described)

    def with_halo(self, operand: int) -> Layout:
        """An input's layout once each rank has fetched the windows that its outputs read."""
        layout, rule = self.inputs[operand], self.rule
        if not rule.tied:
            return layout
        ranges: list[tuple[tuple[int, int], ...] | None] = [None] * len(layout.dims)
        for dim, letter in enumerate(rule.inputs[operand]):
            tie, size = rule.tied.get(letter), rule.sizes[letter]
            if isinstance(tie, Window) and layout.dims[dim]:
                spans = layout.spans(dim, rule.sizes[tie.factor])
                needed = tuple([tie.reach(span, size) for span in spans])
                if needed != tuple([(span.start, span.stop) for span in layout.spans(dim, size)]):
                    ranges[dim] = needed
        if not any(ranges):
            return layout
        return Layout(layout.ranks, layout.dims, split=layout.split, ranges=tuple(ranges))


def device_matrix(
    counts: Iterable[tuple[str, int]], devices: int, repeat_left: bool = False
) -> dict[str, Axes]:
    """Row-major axes for (factor, count) pairs. Repeated calculation takes the last axis."""
    split = [(factor, count) for factor, count in counts if count > 1]
    stride = math.prod([count for _, count in split]) if repeat_left else devices
    axes: dict[str, Axes] = {}
    for factor, count in split:
        stride //= count
        axes[factor] = (Axis(count, stride),)
    return axes


def adopt(rule: Rule, axes: dict[str, Axes], letters: str, dims: Dims, split: str) -> None:
    """Give factors that have no axes yet those of an operand's dimensions, where they fit."""
    for letter, offered in zip(letters, dims):
        if not offered or letter == "1":
            continue
        factor = rule.factor(letter)
        if factor in axes or factor in rule.whole:
            continue
        if not rule.divides(factor, ways(offered)) and (split == "even" or rule.needs_even(factor)):
            # The major part of the split may still survive.
            size, stride = offered[0]
            major = math.gcd(size, rule.sizes[factor])
            if major == 1 or not rule.divides(factor, major):
                continue
            offered = (Axis(major, stride * size // major),)
        if all(a.independent_of(b) for taken in axes.values() for a in taken for b in offered):
            axes[factor] = offered
