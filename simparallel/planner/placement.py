"""A Placement gives each of an operator's factors its axes of ranks; the layouts follow."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterable, Mapping
from functools import cached_property

from simparallel.graph import Rule, Window
from simparallel.graph.rule import Form, Parts
from simparallel.layout import Axes, Axis, Layout, ways
from simparallel.layout.layout import Ranges, coordinates, interned

Dims = tuple[Axes, ...]


class Placement:
    """The layouts in which an operator takes its inputs and leaves its outputs.

    It knows no sizes and never changes, so nodes of one form share it. `scattered` says that the
    pending sum of the first output is to be scattered on dimension 0.
    """

    def __init__(
        self,
        form: Form,
        axes: Mapping[str, Axes],
        ranks: range,
        split: str,
        *,
        scattered: bool = False,
    ) -> None:
        self.form, self.axes, self.ranks, self.split = form, axes, ranks, split
        self.scattered = scattered
        self.input_dims = tuple(map(self.dims, form.inputs))
        self.output_dims = tuple(map(self.dims, form.outputs))
        inputs = [interned(ranks, dims, (), "sum", split) for dims in self.input_dims]
        outputs = []
        reduced = [factor for factor in axes if factor in form.reduced]
        for letters, dims in zip(form.outputs, self.output_dims):
            partial = sum([axes[factor] for factor in reduced if factor not in letters], ())
            reduction = form.reduction if partial else "sum"
            outputs.append(interned(ranks, dims, partial, reduction, split))
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        for letter, tie in form.tied.items():
            if type(tie) is Parts and tie.factor in axes:
                self._cut_at(letter, tie.ranges(self.ways(tie.factor)))

    def _cut_at(self, letter: str, ranges: Ranges) -> None:
        """Give a dimension these blocks in every operand, unless they are even anyway."""

        def cut(layout: Layout, dims: str) -> Layout:
            before = layout.ranges or [None] * len(dims)
            after = tuple([ranges if d == letter else old for d, old in zip(dims, before)])
            return dataclasses.replace(layout, ranges=after) if letter in dims else layout

        if len({stop - start for start, stop in ranges}) > 1:
            self.inputs = tuple(map(cut, self.inputs, self.form.inputs))
            self.outputs = tuple(map(cut, self.outputs, self.form.outputs))

    def keeping_blocks(self, operand: int, layout: Layout) -> Placement:
        """Work on the uneven blocks in which an input lies, if that is all that differs."""
        if not layout.ranges or layout.dims != self.input_dims[operand] or self.form.tied:
            return self
        kept = copy.copy(self)
        for letter, ranges in zip(self.form.inputs[operand], layout.ranges):
            if ranges:
                kept._cut_at(letter, ranges)
        return kept

    def on_terms(self, partial: Axes) -> Placement:
        """The same for a linear operator whose operands are all sums that are pending over axes."""
        # Ranks that hold different terms do different work, as if a factor were split among them.
        placed = Placement(self.form, {**self.axes, "+": partial}, self.ranks, self.split)
        placed.inputs = tuple([dataclasses.replace(x, partial=partial) for x in self.inputs])
        placed.outputs = tuple([dataclasses.replace(x, partial=partial) for x in self.outputs])
        return placed

    def settled(self, output: int) -> Layout:
        """An output's layout once its pending reduction is done."""
        layout = self.outputs[output]
        if not layout.partial:
            return layout
        if self.scattered and not output:
            return layout.with_dims((layout.dims[0] + layout.partial, *layout.dims[1:]))
        return layout.with_dims(layout.dims)

    def dims(self, letters: str) -> Dims:
        """The axes of each of these dimensions."""
        factors = map(self.form.factor, letters) if self.form.tied else letters
        return tuple([self.axes.get(factor, ()) for factor in factors])

    def ways(self, factor: str) -> int:
        return ways(self.axes.get(factor, ()))

    @property
    def workers(self) -> int:
        """How many ranks do distinct work; the others repeat it."""
        return math.prod(map(ways, self.axes.values()))

    @cached_property
    def sharers(self) -> int:
        """How many ranks share the terms of one element of a result."""
        return math.prod(map(self.ways, {*self.form.reduced, *self.form.coupled}))

    @cached_property
    def sites(self) -> tuple[int, ...]:
        """A number for each of `ranks`. Ranks with one number have the same boxes."""
        return coordinates(len(self.ranks), sum(self.axes.values(), ()))

    @property
    def strategy(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(map(ways, self.dims(dims))) for dims in self.form.described)

    def with_halo(self, rule: Rule, operand: int) -> Layout:
        """An input's layout once each rank has fetched the windows that its outputs read."""
        layout = self.inputs[operand]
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
    counts: Iterable[tuple[str, int]], devices: int, *, repeat_left: bool = False
) -> dict[str, Axes]:
    """Row-major axes for (factor, count) pairs.

    Ranks that are left over repeat the calculation. They take the last axis, or the first.
    """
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
