"""Device counts, options, and legal and illegal strategies, from the operators' rules."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from simparallel.arguments import one_of
from simparallel.errors import StrategyError
from simparallel.graph import Node
from simparallel.host.types import Shape
from simparallel.layout import ways
from simparallel.planner import Settings, given_layouts
from simparallel.planner import strategy as strategies
from simparallel.planner.rulebook import BY_NAME, Strategy
from simparallel.testing.cases.blueprint import Matrix
from simparallel.testing.cases.draws import Replayed, Source

# The names of the parameters among a node's inputs, by position.
Parameters = Mapping[int, str]

DEVICES = {"mindspore": (2, 4, 8, 8, 4, 16), "any": (2, 3, 4, 6, 8, 12, 4, 6, 5, 9, 16)}
MANY_DEVICES = {"mindspore": (24, 32, 32, 64), "any": (7, 10, 15, 18, 24, 30, 32, 64, 288)}
DEVICES["mindspore2"], MANY_DEVICES["mindspore2"] = DEVICES["mindspore"], (32, 32, 64)
_REPEAT = "copy"
_SETTINGS = frozenset(field.name for field in dataclasses.fields(Settings))
_OF_CALLS = {"optimizer", "steps", "input_grads", "precision", "randomize", "seed"}


def options(draw: Source, given: Mapping[str, Any], plain: bool = False) -> dict[str, Any]:
    """Keywords for the public calls. Those that are `given`, and not None, stay.

    `plain` options do not scale gradients, and have few ranks.
    """
    given = {key: value for key, value in given.items() if value is not None}
    uneven = given.get("split", "even") != "even"
    devices = Settings(given.get("devices", 1)).devices
    if given.get("rules") in BY_NAME and not BY_NAME[given["rules"]].device_counts.include(devices):
        raise ValueError(f"MindSpore cannot run on {devices} devices. rules='any' can.")
    rules = given.get("rules") or draw.choice(
        [
            name
            for name, rulebook in BY_NAME.items()
            if rulebook.device_counts.include(devices) and not (uneven and rulebook.even_shards)
        ]
    )
    one_of("rules", rules, tuple(BY_NAME))
    rulebook = BY_NAME[rules]
    counts = MANY_DEVICES if draw.one_in(14) and not plain else DEVICES
    found = {"devices": draw.choice(counts[rules]), "rules": rules}
    if not rulebook.even_shards:
        found["split"] = draw.choice(("balanced", "ceil", "nested", "even"))
    if rulebook.redistributes_by_gathering and draw.one_in(2):
        found["enable_alltoall"] = True
    if draw.one_in(12):
        found["dataset_strategy"] = draw.choice(("full_batch", "as_used"))
    if draw.one_in(8) and not plain:
        found["gradients_mean"] = True
    if draw.one_in(16):
        found["loss_repeated_mean"] = False
    return found | given


def settings_of(keywords: Mapping[str, Any]) -> Settings:
    for name in keywords.keys() - _SETTINGS - _OF_CALLS:
        raise TypeError(f"There is no option {name!r}.")
    return Settings(**{key: value for key, value in keywords.items() if key in _SETTINGS})


def legal(
    draw: Source,
    node: Node,
    settings: Settings,
    parameters: Parameters,
    layouts: Mapping[str, Any],
    later: Sequence[tuple[Node, Parameters]] = (),
) -> Strategy | None:
    """A legal strategy, if there is one. The simplest choice splits nothing.

    MindSpore keeps a parameter in one layout. So the inputs that are `parameters` must lie as
    `layouts` says they already do, and so that the `later` nodes can take them too.
    """
    devices = settings.stage_devices
    among = settings.rulebook.searched_factors(node) if settings.mode == "auto_parallel" else ""
    candidates = list(strategies.conceivable_counts(node, settings, devices, among))
    # Faults gather where several factors are split at once, so the richer of two draws is taken.
    drawn = [draw.integer(0, len(candidates) - 1) for _ in range(2)]
    start = max(drawn, key=lambda index: len(candidates[index]))
    for index in (*range(start, len(candidates)), *reversed(range(start))):
        strategy, held = strategies.from_counts(node, candidates[index]), dict(layouts)
        fits = strategies.is_legal(node, strategy, settings, devices)
        if not (fits and settle(node, strategy, settings, parameters, held)):
            continue
        if not later or legal(Replayed([]), later[0][0], settings, later[0][1], held, later[1:]):
            return strategy
    return None


def settle(
    node: Node,
    strategy: Strategy,
    settings: Settings,
    parameters: Parameters,
    layouts: dict[str, Any],
) -> bool:
    """Record how a strategy lays out parameters. False if one lies otherwise already."""
    if not (parameters and settings.rulebook.one_layout_per_parameter):
        return True
    inputs = strategies.place(node, strategy, settings, range(settings.stage_devices)).inputs
    return all(
        layouts.setdefault(name, inputs[index].dims) == inputs[index].dims
        for index, name in parameters.items()
    )


def arrival(draw: Source, shapes: Sequence[Shape], settings: Settings) -> Strategy:
    """A `dataset_strategy`: how each input is split as it arrives."""
    devices, even = settings.stage_devices, settings.split == "even"
    factors = strategies.divisors(devices)[1:]
    useful = [n for n in factors if not even or any(size % n == 0 for size in shapes[0])]
    factor = draw.choice(useful or factors or (1,))
    one_split, found = settings.rulebook.one_split_per_input, []
    for sizes in shapes:
        counts, left = [1] * len(sizes), devices
        for _ in range(1 if one_split else 2):
            fitting = [
                dim
                for dim, size in enumerate(sizes)
                if counts[dim] == 1 and not (even and size % factor)
            ]
            if fitting and left % factor == 0:
                counts[draw.choice(fitting)], left = factor, left // factor
            if not one_split:
                factor = draw.choice(strategies.divisors(left if left > 1 else devices))
        found.append(tuple(counts))
    return tuple(found)


def scattered(draw: Source, node: Node, strategy: Strategy, settings: Settings) -> Strategy | None:
    """Sometimes an `out_strategy` that scatters a pending sum, where the rulebook takes one."""
    if not node.rule.reduced or len(node.outputs) > 1 or not draw.below(3):
        return None
    placement = strategies.place(node, strategy, settings, range(settings.stage_devices))
    layout = placement.outputs[0]
    if not (layout.partial and layout.dims):
        return None
    splits = list(layout.splits)
    # A dimension that is split already then lies on two axes, which nothing else brings about.
    dims = [dim for dim, count in enumerate(splits) if count > 1] or range(len(splits))
    dim = 0 if settings.rulebook.scatters_first_dimension_only else draw.choice(dims)
    splits[dim] *= ways(layout.partial)
    node.out_strategy = (tuple(splits),)
    try:
        strategies.scattered_output(node, placement, settings)
    except StrategyError:
        return None
    return (tuple(splits),)


def as_layouts(draw: Source, node: Node, strategy: Strategy, settings: Settings) -> Matrix | None:
    """A strategy on a device matrix in a drawn order, if the rulebook takes that."""
    counts = strategies.to_counts(node, strategy)
    counts[_REPEAT] = settings.stage_devices // math.prod(counts.values())
    axes: dict[str, list[str]] = {}
    sizes = {}
    for factor, count in counts.items():
        # A count may lie on two axes, which need not be neighbours.
        major = draw.choice(strategies.divisors(count)[:-1] or (1,))
        parts = {f"{factor}0": major, f"{factor}1": count // major}
        axes[factor] = [name for name, size in parts.items() if size > 1]
        sizes.update({name: parts[name] for name in axes[factor]})
    if not sizes or not all(strategy):
        return None
    left = list(sizes)
    names = tuple([left.pop(draw.integer(0, len(left) - 1)) for _ in sizes])
    maps = tuple(
        tuple([tuple(axes.get(node.rule.factor(letter), ())) or "None" for letter in letters])
        for letters in node.rule.described
    )
    matrix = Matrix(tuple([sizes[name] for name in names]), names, maps)
    node.strategy, node.attributes = strategy, {given_layouts.INPUTS: matrix.layouts()}
    if strategies.is_legal(node, strategy, settings, settings.stage_devices):
        return matrix
    node.strategy, node.attributes = None, {}
    return None


def illegal(
    draw: Source, node: Node, strategy: Strategy, settings: Settings
) -> tuple[Strategy, str]:
    """A strategy made by breaking one rule of a legal one, and the rule in words."""
    broken: dict[str, list[Strategy]] = {}
    for reason, changed in _breakages(node, strategy, settings):
        broken.setdefault(reason, []).append(changed)
    reason = draw.choice(list(broken))
    return draw.choice(broken[reason]), reason


def _breakages(
    node: Node, strategy: Strategy, settings: Settings
) -> Iterator[tuple[str, Strategy]]:
    """All but the last kind are illegal by arithmetic, whatever the planner thinks of them."""
    rule, devices = node.rule, settings.stage_devices

    def with_entry(operand: int, entry: Sequence[int]) -> Strategy:
        return (*strategy[:operand], tuple(entry), *strategy[operand + 1 :])

    yield "it has a tuple too many", (*strategy, strategy[-1])
    if strategy[-1] and all(strategy):
        yield "it lacks a tuple", strategy[:-1]
    named = [rule.factor(letter) for letters in rule.described for letter in letters]
    for operand, (letters, entry) in enumerate(zip(rule.described, strategy)):
        yield "a tuple is too long", with_entry(operand, (*entry, 1))
        if entry:
            yield "a tuple is too short", with_entry(operand, entry[1:])
        for dim, letter in enumerate(letters):
            factor, size = rule.factor(letter), rule.sizes[letter]
            for count in (0, -1, -2):
                changed = with_entry(operand, (*entry[:dim], count, *entry[dim + 1 :]))
                yield "an entry is less than 1", changed
            if letter == "1":
                changed = with_entry(operand, (*entry[:dim], 2, *entry[dim + 1 :]))
                yield "it splits a dimension that is broadcast", changed
                continue
            for count in (devices * 2, devices + 1):
                alone = strategies.from_counts(node, {factor: count})
                yield "its product does not divide the device count", alone
            for count in strategies.divisors(devices)[1:]:
                alone = strategies.from_counts(node, {factor: count})
                if factor in rule.whole:
                    yield "it splits a dimension that every rank needs whole", alone
                if size % count and settings.split == "even":
                    yield "an entry does not divide its dimension", alone
                if named.count(factor) > 1 and count != entry[dim]:
                    changed = with_entry(operand, (*entry[:dim], count, *entry[dim + 1 :]))
                    yield "two tensors split one dimension differently", changed
    if settings.rules != "any":
        for candidate in strategies.conceivable(node, settings, devices):
            if not strategies.is_legal(node, candidate, settings, devices):
                yield "MindSpore refuses it, though it could run", candidate
