"""Strategies: which are legal, which is the default, and what a refusal says."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from simparallel.errors import StrategyError
from simparallel.graph import Node
from simparallel.graph.rule import Form
from simparallel.host.memo import Memo
from simparallel.layout import Layout, ways
from simparallel.planner import given_layouts
from simparallel.planner.placement import Placement, device_matrix
from simparallel.planner.rulebook import Refusal, Strategy
from simparallel.planner.settings import Settings

# How many strategies a refusal looks through for the nearest legal one.
_NEAREST_AMONG = 20_000
# The strategies that break no general rule. Their counts divide the number of ranks.
_SOUND = Memo[bool]()


def given(node: Node) -> Strategy | None:
    """The user's strategy, with an empty tuple for each scalar that it leaves out."""
    strategy, described = node.strategy, node.rule.described
    if strategy is None or len(strategy) == len(described):
        return strategy
    if len(strategy) != len([letters for letters in described if letters]):
        return strategy  # which rule G1 refuses
    entries = iter(strategy)
    return tuple(next(entries) if letters else () for letters in described)


def default(node: Node, settings: Settings, devices: int) -> Strategy:
    """The batch strategy. Under rules="any" a batch that cannot be split is left whole."""
    rule, entry = node.rule, settings.rulebook.entry(node)
    if entry.batch:
        letter = entry.batch(node)
    elif getattr(node.op, "arity", 1) > 1:  # its inputs broadcast, so the output has the batch
        first = rule.outputs[0][:1]
        letter = first if first and rule.sizes[first] > 1 else ""
    else:
        letter = rule.inputs[0][:1] if rule.inputs else ""
    factor, count = rule.factor(letter), devices
    if settings.rulebook.default_by_common_divisor and factor in rule.sizes:
        count = max([n for n in divisors(devices) if rule.divides(factor, n)])
    strategy = from_counts(node, {factor: count} if letter != "1" else {})
    may_stay_whole = not settings.rulebook.default_must_split
    if may_stay_whole and any(refusals(node, strategy, settings, devices)):
        return from_counts(node, {})
    return strategy


def from_counts(node: Node, counts: dict[str, int]) -> Strategy:
    """The strategy that splits each factor so many ways."""
    rule = node.rule
    return tuple([tuple([counts.get(rule.factor(d), 1) for d in dims]) for dims in rule.described])


def to_counts(node: Node, strategy: Strategy) -> dict[str, int]:
    return _counts(node.rule, strategy)


def _counts(form: Form, strategy: Strategy) -> dict[str, int]:
    counts = dict.fromkeys(form.factors, 1)
    for letters, entry in zip(form.described, strategy):
        for letter, count in zip(letters, entry):
            if count > 1:
                counts[form.factor(letter)] = count
    return counts


def refusals(node: Node, strategy: Strategy, settings: Settings, devices: int) -> Iterator[Refusal]:
    """The rules that a strategy breaks, in MindSpore's order, without the late ones.

    Only the first is sure to make sense.
    """
    limits = settings.rules, settings.split, settings.mode, settings.fully_use_devices
    key = node.rule.signature(devices), strategy, devices, limits
    sound = key in _SOUND
    if not sound and (broken := _malformed(node, strategy, settings, devices)):
        yield broken
        return
    yield from settings.rulebook.entry(node).limits(node, strategy, devices)
    if not sound:
        if conflicts := list(_conflicts(node, strategy, settings, devices)):
            yield from conflicts
        else:
            _SOUND.keep(key, True)


def _malformed(node: Node, strategy: Strategy, settings: Settings, devices: int) -> Refusal | None:
    rule = node.rule
    if len(strategy) != len(rule.described):
        return Refusal(
            "G1", f"needs {len(rule.described)} tuples, one per tensor, not {len(strategy)}"
        )
    for operand, (letters, counts) in enumerate(zip(rule.described, strategy)):
        if len(letters) != len(counts):
            what = _operand(node, operand)
            return Refusal("G2", f"needs {len(letters)} entries for {what}, not {len(counts)}")
        for dim, (letter, count) in enumerate(zip(letters, counts)):
            if count != 1 and (
                broken := _entry_refusal(rule.sizes[letter], count, settings, devices)
            ):
                return Refusal(broken.rule, _cannot_split(node, operand, dim, count, broken.reason))
    return None


def _conflicts(
    node: Node, strategy: Strategy, settings: Settings, devices: int
) -> Iterator[Refusal]:
    rule, entry = node.rule, settings.rulebook.entry(node)
    seen: dict[str, tuple[int, int]] = {}
    for operand, (letters, counts) in enumerate(zip(rule.described, strategy)):
        for dim, (letter, count) in enumerate(zip(letters, counts)):
            factor = rule.factor(letter)
            if count > 1 and (broken := _factor_refusal(node, factor, count, settings)):
                yield Refusal(broken.rule, _cannot_split(node, operand, dim, count, broken.reason))
            other, expected = seen.setdefault(factor, (operand, count))
            if expected != count:
                reason = (
                    f"the matching dimension of {_operand(node, other)} is split {expected} ways"
                )
                yield Refusal(entry.agreement, _cannot_split(node, operand, dim, count, reason))
    workers = math.prod([count for _, count in seen.values()])
    if devices % workers:
        yield Refusal("G5", f"would use {workers} ranks, which does not divide {devices}")
    searched = settings.mode == "auto_parallel"
    if searched and settings.fully_use_devices and workers not in (1, devices):
        yield Refusal(
            "fully_use_devices",
            f"would use {workers} of {devices} ranks, but auto_parallel needs 1 or all unless "
            "fully_use_devices is False",
        )


def _entry_refusal(size: int, count: int, settings: Settings, devices: int) -> Refusal | None:
    if count < 1:
        return Refusal("G3", "each entry must be at least 1")
    if size % count and settings.split == "even":
        return Refusal("G3", f"{count} does not divide {size}")
    only_powers = settings.rulebook.power_of_two_splits and devices.bit_count() == 1
    if only_powers and count.bit_count() != 1:
        return Refusal("G4", f"on {devices} ranks each entry must be a power of 2")
    return None


def _factor_refusal(node: Node, factor: str, count: int, settings: Settings) -> Refusal | None:
    rule = node.rule
    if factor == "1" or factor in rule.whole:
        return Refusal("unsplittable", "every rank needs all of it")
    if rule.tied and not rule.divides(factor, count):
        if rule.needs_even(factor):
            return Refusal("blocks", f"{count} does not divide its {rule.sizes[factor]} blocks")
        if settings.split == "even":
            return Refusal("G3", f"{count} does not divide the result's {rule.sizes[factor]}")
    return None


def _operand(node: Node, operand: int) -> str:
    rule = node.rule
    letters = rule.described[operand]
    shape = tuple(rule.sizes[letter] for letter in letters)
    if letters not in rule.inputs:
        return f"its output {shape}"
    return f"its input {shape}" if len(rule.inputs) == 1 else f"input {operand} {shape}"


def _cannot_split(node: Node, operand: int, dim: int, count: int, reason: str) -> str:
    return f"cannot split dimension {dim} of {_operand(node, operand)} {count} ways: {reason}"


def late_refusals(
    node: Node, strategy: Strategy, settings: Settings, devices: int
) -> list[Refusal]:
    late = list(settings.rulebook.entry(node).late(node, strategy, devices))
    if given_layouts.INPUTS in node.attributes and strategy == given(node):
        late += given_layouts.refusals(node, settings, devices)
    return late


def is_legal(node: Node, strategy: Strategy, settings: Settings, devices: int) -> bool:
    broken = any(refusals(node, strategy, settings, devices))
    return not (broken or late_refusals(node, strategy, settings, devices))


def conceivable(
    node: Node, settings: Settings, devices: int, among: str = ""
) -> Iterator[Strategy]:
    """Every strategy whose factors (of those `among`) can be split so. Not all are legal."""
    for counts in conceivable_counts(node, settings, devices, among):
        yield from_counts(node, counts)


def conceivable_counts(
    node: Node, settings: Settings, devices: int, among: str = ""
) -> Iterator[dict[str, int]]:
    """The same strategies, each as the counts of the factors that it splits."""
    rule = node.rule
    described = {rule.factor(letter) for letters in rule.described for letter in letters}
    factors = [f for f in among or rule.factors if f in described and f not in rule.whole]
    fitting = []
    for factor in factors:
        even = settings.split == "even" or rule.needs_even(factor)
        fitting.append([n for n in divisors(devices)[1:] if not even or rule.divides(factor, n)])

    def extend(counts: dict[str, int], first: int, left: int) -> Iterator[dict[str, int]]:
        """These counts, and those that also split factors from `first` on, the last ones first."""
        yield counts
        for index in reversed(range(first, len(factors))):
            for count in fitting[index]:
                if left % count == 0:
                    yield from extend({**counts, factors[index]: count}, index + 1, left // count)

    return extend({}, 0, devices)


def legal(node: Node, settings: Settings, devices: int, among: str = "") -> list[Strategy]:
    """The legal strategies, starting with the least split."""
    options = conceivable(node, settings, devices, among)
    return [strategy for strategy in options if is_legal(node, strategy, settings, devices)]


@lru_cache(maxsize=256)
def divisors(number: int) -> tuple[int, ...]:
    return tuple(d for d in range(1, number + 1) if number % d == 0)


def refuse(
    node: Node, refusal: Refusal, strategy: Strategy, settings: Settings, devices: int
) -> StrategyError:
    """The error for a refused strategy, with the nearest legal one."""

    def distance(other: Strategy) -> tuple[float, int]:
        pairs = [pair for a, b in zip(strategy, other) for pair in zip(a, b)]
        workers = math.prod(to_counts(node, other).values())
        return round(sum(abs(math.log2(max(a, 1) / b)) for a, b in pairs), 9), -workers

    options = sorted(
        itertools.islice(conceivable(node, settings, devices), _NEAREST_AMONG), key=distance
    )
    nearest = next((s for s in options if is_legal(node, s, settings, devices)), None)
    origin = "Strategy given" if node.strategy is not None else "Default strategy"
    advice = f"Nearest legal: {nearest}." if nearest is not None else "No strategy is legal."
    return error(node, refusal, f" {origin}: {strategy}. {advice}", nearest)


def error(
    node: Node, refusal: Refusal, advice: str = "", nearest: Strategy | None = None
) -> StrategyError:
    message = f"{node} {refusal.reason} (rule {refusal.rule}).{advice}"
    return StrategyError(
        message, rule=refusal.rule, operator=node.kind, name=node.name, nearest=nearest
    )


def place(node: Node, strategy: Strategy, settings: Settings, ranks: range) -> Placement:
    """The placement that MindSpore gives a legal strategy."""
    form, entry = node.rule.form, settings.rulebook.entry(node)
    if given_layouts.INPUTS in node.attributes:
        if not given_layouts.lies_on(node, ranks):
            reason = f"runs on the ranks {ranks[0]} to {ranks[-1]}, but its layouts list others"
            raise error(node, Refusal("layout-devices", reason))
        return Placement(form, given_layouts.factor_axes(node), ranks, settings.split)
    order = entry.device_order(node, strategy) if entry.device_order else ""
    repeat_left = bool(entry.repeat_left and entry.repeat_left(node, strategy))
    scattered = bool(entry.scatters and entry.scatters(node, strategy))
    return _placed(form, strategy, order, repeat_left, ranks, settings.split, scattered)


@lru_cache(maxsize=1 << 14)
def _placed(
    form: Form,
    strategy: Strategy,
    order: str,
    repeat_left: bool,
    ranks: range,
    split: str,
    scattered: bool,
) -> Placement:
    counts = dict.fromkeys(order, 1) | _counts(form, strategy)
    axes = device_matrix(counts.items(), len(ranks), repeat_left=repeat_left)
    return Placement(form, axes, ranks, split, scattered=scattered)


def scattered_output(node: Node, placement: Placement, settings: Settings) -> Layout:
    """The layout that `out_strategy` asks for: a pending sum may be scattered on a dimension."""
    layout, wanted = placement.outputs[0], node.out_strategy
    entry, shape = settings.rulebook.entry(node), node.outputs[0].shape
    if not entry.out_strategy:
        raise error(node, Refusal("G7", f"takes no out_strategy, but was given {wanted}"))
    for refusal in entry.out_limits(node, placement.strategy, len(placement.ranks)):
        raise error(node, refusal)
    options = [layout.with_dims(layout.dims)]
    for dim in settings.rulebook.scatter_dimensions(len(shape)):
        axes = layout.dims[dim] + layout.partial
        if layout.partial and (settings.split != "even" or shape[dim] % ways(axes) == 0):
            options.append(layout.with_dims((*layout.dims[:dim], axes, *layout.dims[dim + 1 :])))
    for option in options:
        if wanted == (option.splits,) and given_layouts.fits_output(node, option):
            return option
    named = given_layouts.OUTPUTS in node.attributes
    choices = " or ".join(str(option if named else (option.splits,)) for option in options)
    reason = f"cannot have out_strategy {wanted} for its output {shape}"
    raise error(node, Refusal("out_strategy", reason), f" Legal: {choices}.")
