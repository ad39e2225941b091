"""Hypothesis strategies for sharded training.

Each builds legal values directly from the operators' rules, and shrinks towards few ranks, small
shapes and little splitting. Where a keyword is None, it is drawn too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

from hypothesis import strategies as st

from simparallel.arguments import one_of, require_positive
from simparallel.errors import StrategyError
from simparallel.host.types import Shape
from simparallel.layout import SPLITS, Layout
from simparallel.layout.mesh import Mesh
from simparallel.planner.rulebook import BY_NAME
from simparallel.planner.settings import RULEBOOKS
from simparallel.testing.cases import Case, build, catalogue, scales, splits
from simparallel.testing.cases import layouts as placing
from simparallel.testing.cases.draws import Replayed, Source
from simparallel.testing.cases.sharding import Sharder, Sharding
from simparallel.testing.deadlines import exempt_compilation

__all__ = [
    "Case",
    "Sharding",
    "device_counts",
    "illegal_cases",
    "layout_pairs",
    "layouts",
    "meshes",
    "networks",
    "operator_cases",
    "shapes",
    "shardings",
]

T = TypeVar("T")
exempt_compilation()


class _Drawn(Source):
    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw

    def below(self, count: int) -> int:
        return self.draw(_below(count))

    def value(self, given: Any) -> Any:
        """A keyword that may be a value, or a strategy for one."""
        return self.draw(given) if isinstance(given, st.SearchStrategy) else given

    def values(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return {key: self.value(given) for key, given in keywords.items()}


@lru_cache(maxsize=1024)
def _below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


@st.composite
def _built(draw: st.DrawFn, make: Callable[[_Drawn], T]) -> T:
    return make(_Drawn(draw))


def _validated(options: dict[str, Any]) -> dict[str, Any]:
    """Mistakes are raised where the strategy is made, and not in the middle of a test."""
    fixed = {key: x for key, x in options.items() if not isinstance(x, st.SearchStrategy)}
    splits.settings_of(splits.options(Replayed([]), fixed))
    return options


def device_counts(rules: str = "any", max_devices: int = 16) -> st.SearchStrategy[int]:
    """The numbers of ranks, from 2, that a rulebook accepts."""
    one_of("rules", rules, RULEBOOKS)
    if max_devices < 2:
        raise ValueError(f"max_devices must be at least 2, not {max_devices}.")
    counts = range(2, max_devices + 1)
    return st.sampled_from([n for n in counts if BY_NAME[rules].device_counts.include(n)])


def meshes(
    devices: int | st.SearchStrategy[int] | None = None, max_axes: int = 3, permuted: bool = True
) -> st.SearchStrategy[Mesh]:
    """Meshes whose axes are named "dp", "tp", "cp" and so on. Some have `permuted` ranks."""
    require_positive(max_axes=max_axes)

    def make(draw: _Drawn) -> Mesh:
        count = draw.choice(splits.DEVICES["any"]) if devices is None else draw.value(devices)
        require_positive(devices=count)
        return placing.mesh(draw, count, max_axes, permuted)

    return _built(make)


def shapes(
    min_dims: int = 1, max_dims: int = 4, layout: Layout | None = None
) -> st.SearchStrategy[Shape]:
    """Small shapes, with distinct sizes up to 4 dimensions; or shapes that a `layout` can hold."""
    if not 0 <= min_dims <= max_dims:
        raise ValueError(f"There is no number of dimensions from {min_dims} to {max_dims}.")
    if layout is not None:
        return _built(lambda draw: placing.fitting_shape(draw, (layout,)))
    return _built(lambda draw: scales.small_shape(draw, draw.integer(min_dims, max_dims)))


def layouts(
    shape: Shape,
    mesh: Mesh | st.SearchStrategy[Mesh] | None = None,
    split: str | None = None,
    partial: bool = False,
) -> st.SearchStrategy[Layout]:
    """Layouts that can hold a tensor of this shape. With `partial` some have a pending sum."""
    one_of("split", split or SPLITS[0], SPLITS)
    shape, on = tuple(shape), meshes() if mesh is None else mesh
    for size in shape:
        require_positive(size=size)

    def make(draw: _Drawn) -> Layout:
        chosen = draw.value(on), len(shape), shape, placing.convention(draw, split)
        return placing.layout(draw, *chosen, partial)

    return _built(make)


def layout_pairs(
    mesh: Mesh | st.SearchStrategy[Mesh] | None = None,
    split: str | None = None,
    partial: bool = False,
    max_dims: int = 3,
) -> st.SearchStrategy[tuple[Shape, Layout, Layout]]:
    """(shape, source, target) of a redistribution. With `partial` a source may hold a pending sum.

    Unless a `mesh` is given, the two may lie on different meshes of the same ranks.
    """
    one_of("split", split or SPLITS[0], SPLITS)
    require_positive(max_dims=max_dims)
    on = meshes() if mesh is None else mesh

    def make(draw: _Drawn) -> tuple[Shape, Layout, Layout]:
        first = second = draw.value(on)
        if mesh is None and draw.one_in(2):
            second = placing.mesh(draw, first.size, 3, True)
        form = draw.integer(1, max_dims), None, placing.convention(draw, split)
        pair = (
            placing.layout(draw, first, *form, partial),
            placing.layout(draw, second, *form, False),
        )
        return placing.fitting_shape(draw, pair), *pair

    return _built(make)


def operator_cases(
    operators: Iterable[str] | None = None,
    *,
    dtype: Any = None,
    max_elements: int = scales.USUAL,
    **options: Any,
) -> st.SearchStrategy[Case]:
    """One of the named `operators`, or of all, with a legal strategy.

    `options` are keywords of `sp.check`, such as `devices`, `rules` and `split`, as values or as
    strategies. `dtype` is that of the floats; it matters with `precision="native"`. Without
    either, both are drawn. A drawn shape has about `max_elements` at most.
    """
    require_positive(max_elements=max_elements)
    kinds, given = catalogue.enrolled(operators), _validated(options)
    return _built(lambda draw: build.single(draw, kinds, draw.values(given), dtype, max_elements))


def illegal_cases(
    operators: Iterable[str] | None = None, **options: Any
) -> st.SearchStrategy[Case]:
    """One operator with a strategy that must raise StrategyError. `case.illegal` says why."""
    kinds, given = catalogue.enrolled(operators), _validated(options)
    return _built(lambda draw: build.illegal(draw, kinds, draw.values(given)))


def networks(
    operators: Iterable[str] | None = None,
    *,
    max_operators: int = build.MAX_OPERATORS,
    dtype: Any = None,
    max_elements: int = scales.USUAL,
    **options: Any,
) -> st.SearchStrategy[Case]:
    """Networks with branches and shared parameters. Some train for a few steps.

    Beside the named `operators` they hold the Reshape, Mul and Add that fit one to the next. The
    keywords are those of `operator_cases`.
    """
    require_positive(max_operators=max_operators, max_elements=max_elements)
    kinds, given = catalogue.enrolled(operators), _validated(options)
    return _built(
        lambda draw: build.network(
            draw, kinds, draw.values(given), dtype, max_operators, max_elements
        )
    )


def shardings(
    net: Callable[..., Any], *inputs: Any, keep: bool = False, **options: Any
) -> st.SearchStrategy[Sharding]:
    """Legal strategies for every operator of your own network, on inputs of global shape.

    `keep=True` leaves the strategies that the network has. `options` are keywords of `sp.check`,
    as values or as strategies. Raises StrategyError if the options allow no sharding at all.
    """
    if "strategies" in options or options.get("mode") not in (None, "semi_auto_parallel"):
        raise ValueError("shardings draws the strategies of semi_auto_parallel itself.")
    _validated(options)
    sharders: dict[str, Sharder] = {}

    def make(draw: _Drawn) -> Sharding:
        given = draw.values(options)
        key = repr([given[k] for k, x in options.items() if isinstance(x, st.SearchStrategy)])
        sharder = sharders.get(key) or sharders.setdefault(key, Sharder(net, inputs, given, keep))
        try:
            return sharder.draw(draw)
        except StrategyError:
            if given.get("rules"):
                raise
        # MindSpore cannot shard this network on so many ranks, but the engine can.
        key, given = f"{key} any", {**given, "rules": "any"}
        sharder = sharders.get(key) or sharders.setdefault(key, Sharder(net, inputs, given, keep))
        return sharder.draw(draw)

    return _built(make)
