"""Sharding rules, as data: einsum-like factors and what splitting each one means."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from simparallel.host.types import Shape

MAX_NDIM = 16
_ALPHABETS = (string.ascii_lowercase, string.ascii_uppercase, "αβγδεζηθικλμνξοπ")
_REDUCTIONS = ("sum", "max", "min", "prod")
_IDEOGRAPHS = 0x4E00  # the start of some 20,000 consecutive letters


def letters(count: int, alphabet: int = 0) -> str:
    """Names for `count` dimensions. The alphabets share no letter, and none uses x, y or z."""
    return _ALPHABETS[alphabet][:count]


def nth_letter(index: int) -> str:
    """A name for one of any number of dimensions. It is never in alphabet 0, nor x, y or z."""
    named = _ALPHABETS[1] + _ALPHABETS[2]
    return named[index] if index < len(named) else chr(_IDEOGRAPHS + index)


class Blocks(NamedTuple):
    """A dimension made of one equal block per index of `factor`, which must split evenly."""

    factor: str


class Parts(NamedTuple):
    """A dimension made of one part per index of `factor`, from each of `edges` to the next."""

    factor: str
    edges: tuple[int, ...]

    def ranges(self, count: int) -> tuple[tuple[int, int], ...]:
        """The interval of each block when the factor is split `count` ways, evenly."""
        return tuple(itertools.pairwise(self.edges[:: (len(self.edges) - 1) // count]))


class Window(NamedTuple):
    """A dimension of which index i of `factor` needs the positions

    from `(i * scale + low) // divisor` to `(i * scale + high) // divisor`, both included.
    """

    factor: str
    scale: int
    low: int
    high: int
    divisor: int = 1

    def reach(self, span: slice, size: int) -> tuple[int, int]:
        """The interval, within `size`, that the factor's interval `span` needs."""
        start = min(max((span.start * self.scale + self.low) // self.divisor, 0), size)
        if span.start == span.stop:
            return start, start
        stop = ((span.stop - 1) * self.scale + self.high) // self.divisor + 1
        return start, min(max(stop, start), size)


Tie = Blocks | Parts | Window


class Form:
    """What a Rule says whatever the sizes. Equal forms are one object, so they make cheap keys."""

    __slots__ = (
        "coupled",
        "described",
        "factors",
        "inputs",
        "outputs",
        "reduced",
        "reduction",
        "tied",
        "whole",
    )

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    described: tuple[str, ...]
    factors: str
    reduced: str
    reduction: str
    whole: str
    coupled: str
    tied: Mapping[str, Tie]

    def factor(self, letter: str) -> str:
        """The factor whose split a dimension follows."""
        tie = self.tied.get(letter)
        return letter if tie is None else tie.factor


class _Parsed(Form):
    """A Form with what its Rules copy."""

    __slots__ = ("arguments", "fields", "invents", "shapers", "summed")

    def __init__(
        self,
        text: str,
        reductions: tuple[str, str, str, str],
        whole: str,
        coupled: str,
        tied: tuple[tuple[str, Tie], ...],
        sized: tuple[str, ...],
        strategy: str | None,
        device_order: str,
    ) -> None:
        """The text "->ab" has one 0-d input, and "*->ab" none. `sized` only tells forms apart."""
        self.arguments = text, reductions, whole, coupled, tied, sized, strategy
        left, arrow, right = text.partition("->")
        if not arrow:
            raise ValueError(f"The rule {text!r} has no '->'.")
        self.inputs = () if left == "*" else tuple(left.split(","))
        self.outputs = tuple(right.split(","))
        self.described = self.inputs if strategy is None else tuple(strategy.split(","))
        named = [(kind, factors) for kind, factors in zip(_REDUCTIONS, reductions) if factors]
        if len(named) > 1:
            raise ValueError(f"The rule {text!r} mixes two kinds of reduction.")
        self.reduction, self.reduced = named[0] if named else ("sum", "")
        self.whole, self.coupled, self.tied = whole, coupled, dict(tied)
        appearing = device_order + "".join(filter(str.isalpha, text))
        self.factors = "".join(dict.fromkeys(map(self.factor, appearing)))
        # The factors whose terms are rounded into one element of a result.
        self.summed = set(coupled)
        if self.reduction in ("sum", "prod"):
            self.summed.update(self.reduced)
        # Whether an output may be empty or have too many dimensions, though no input does.
        self.invents = not set(right) <= set(left + ",1") or max(map(len, self.outputs)) > MAX_NDIM
        self.shapers = tuple(map(_shaper, self.outputs))
        self.fields = tuple([getattr(self, name) for name in Form.__slots__])


def _shaper(dims: str) -> Callable[[Mapping[str, int]], Shape]:
    """A function from the letters' sizes to the shape that has these dimensions."""
    return itemgetter(*dims) if len(dims) > 1 else partial(_short_shape, dims)


def _short_shape(dims: str, sizes: Mapping[str, int]) -> Shape:
    """Not a closure, which would keep a graph, and the results that hold it, from being pickled."""
    return (sizes[dims],) if dims else ()


_parsed = lru_cache(maxsize=4096)(_Parsed)


class Rule(Form):
    """How an operator's dimensions relate, as in `Rule("mk,kn->mn", sum="k")`.

    Each letter is a dimension, and "1" one of size 1. A letter is a *factor*, which a strategy
    can split, unless `tied` makes it follow another factor.

    sum, max, min, prod: splitting these leaves a pending reduction in the outputs that lack them.
    whole: these cannot be split.
    coupled: splitting these needs communication midway, so the operator is expanded.
    sizes: the sizes of letters that no input has.
    device_order: the factors, major to minor, in the device matrix. By default as they appear.
    strategy: the dimensions that a strategy's tuples describe, if not the inputs'.
    """

    __slots__ = ("form", "sizes", "terms", "text")

    # How many terms are rounded into one element of a result. It is known once sizes are bound.
    terms: int

    def __init__(
        self,
        text: str,
        *,
        sum: str = "",
        max: str = "",
        min: str = "",
        prod: str = "",
        whole: str = "",
        coupled: str = "",
        tied: Mapping[str, Tie] | None = None,
        sizes: Mapping[str, int] | None = None,
        device_order: str = "",
        strategy: str | None = None,
    ) -> None:
        self.text, self.sizes = text, {"1": 1, **sizes} if sizes else {"1": 1}
        ties, kinds = tuple(tied.items()) if tied else (), (sum, max, min, prod)
        self._take(
            _parsed(text, kinds, whole, coupled, ties, tuple(self.sizes), strategy, device_order)
        )

    def _take(self, form: _Parsed) -> None:
        """Copy a form's fields, in the order of `Form.__slots__`."""
        self.form = form
        (
            self.coupled,
            self.described,
            self.factors,
            self.inputs,
            self.outputs,
            self.reduced,
            self.reduction,
            self.tied,
            self.whole,
        ) = form.fields

    def lead_with(self, letters: str) -> None:
        """Put these dimensions' factors first in the device matrix."""
        self._take(_parsed(*self.form.arguments, letters + self.factors))

    def bind(self, inputs: Sequence[Any]) -> list[Shape]:
        """Learn the letters' sizes from the inputs' shapes, and return those of the outputs."""
        sizes, found = self.sizes, []
        if len(inputs) != len(self.inputs):
            raise ValueError(f"it takes {len(self.inputs)} tensors")
        for index, dims in enumerate(self.inputs):
            shape = inputs[index].shape
            if len(dims) != len(shape):
                raise ValueError(f"input {index} must have {len(dims)} dimensions")
            for dim, letter in enumerate(dims):
                if sizes.setdefault(letter, shape[dim]) != shape[dim]:
                    raise ValueError(
                        f"dimension {dim} of input {index} is {shape[dim]} where "
                        f"{sizes[letter]} is needed"
                    )
        for shaper in self.form.shapers:
            found.append(shaper(sizes))
        self.terms = 1
        for letter in self.form.summed:
            self.terms *= sizes[letter]
        return found

    def signature(self, devices: int) -> Hashable:
        """Equal for two bound rules of one form if each divisor of `devices` divides both alike."""
        parts: list[Hashable] = [self.form]
        for size in self.sizes.values():
            parts.append(math.gcd(size, devices))
        return tuple(parts)

    def divides(self, factor: str, count: int) -> bool:
        """Whether `count` divides a factor and every dimension that follows it."""
        if self.sizes[factor] % count:
            return False
        return all(
            self.sizes[d] % count == 0
            for d, tie in self.tied.items()
            if tie.factor == factor and type(tie) is not Parts
        )

    def needs_even(self, factor: str) -> bool:
        return any(type(tie) is not Window and tie.factor == factor for tie in self.tied.values())

    def __repr__(self) -> str:
        marks = {self.reduction: self.reduced, "whole": self.whole, "coupled": self.coupled}
        extras = "".join(f", {key}={value!r}" for key, value in marks.items() if value)
        return f"Rule({self.text!r}{extras})"
