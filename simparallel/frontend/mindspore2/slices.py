"""The slices of parameters that MindSpore leaves on a rank once it has compiled their network.

Here every process has whole parameters. So slices are cut to be saved, and joined when loaded.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from simparallel.errors import Mismatch, Unsupported
from simparallel.frontend import launched
from simparallel.host.types import Array
from simparallel.layout import Layout, extent
from simparallel.layout.names import show_ranks
from simparallel.tracing.parameter import Parameter, home_of

PROCESSES = "A script that calls get_rank() gets a process for each rank from `simparallel run`."

# The files to which this process has written its slices.
_written: set[str] = set()


class Slices:
    """How some parameters lie on the ranks."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._rank, self._parameters = launched.rank, list(parameters)
        homes = {id(x): home for x in self._parameters if (home := _home(x))}
        # By id, the layout of each parameter that not every rank holds whole.
        self._layouts = {key: x for key, (x, devices) in homes.items() if x.copies < devices}
        self._staged = any(len(x.ranks) < devices for x, devices in homes.values())

    def require_savable(self) -> None:
        """Refuse `integrated_save=False` where this process cannot write what a rank would."""
        if self._layouts and not self._rank:
            name = next(x.name for x in self._parameters if id(x) in self._layouts)
            raise Unsupported(
                f"integrated_save=False writes one rank's part of {name!r}, but this process "
                f"stands for all ranks, so the other parts would be lost. {PROCESSES} "
                "integrated_save=True writes whole parameters."
            )

    def claim(self, path: Path) -> None:
        """Refuse to write this rank's slices over another's."""
        if self._rank and self._layouts and (real := os.path.realpath(path)) not in _written:
            if not self._rank.claims(("slices", real)):
                raise ValueError(
                    f"With integrated_save=False two ranks write {path}, so the slices of one "
                    "would be lost. Put get_rank() in the name of the file or of its folder."
                )
            _written.add(real)

    def holds(self, parameter: Parameter) -> bool:
        """False for a parameter of another stage of a pipeline."""
        layout = self._layouts.get(id(parameter))
        return not (layout and self._rank) or self._rank.index in layout.ranks

    def shape(self, parameter: Parameter) -> tuple[int, ...]:
        """That of this rank's slice."""
        layout = self._layouts.get(id(parameter))
        if not (layout and self._rank and self.holds(parameter)):
            return parameter.shape
        return extent(layout.box(parameter.shape, self._rank.index))

    def cut(self, parameter: Parameter, whole: Array) -> Array:
        """This rank's slice of values for a parameter that it holds."""
        layout = self._layouts.get(id(parameter))
        if not (layout and self._rank):
            return whole
        return np.asarray(whole[layout.box(parameter.shape, self._rank.index)])

    def joined(self, given: Mapping[str, Array]) -> dict[str, Array]:
        """By name, whole values, from those that each rank was given, which are slices or whole.

        All ranks call it together, unless there is no pipeline and all that is given is whole.
        """
        by_name = {x.name: x for x in self._parameters}
        sliced = any(array.shape != by_name[name].shape for name, array in given.items())
        if not (self._rank and (sliced or self._staged)):
            return dict(given)
        found, own = {}, {}
        for name, array in given.items():
            parameter = by_name[name]
            if id(parameter) not in self._layouts:
                found[name] = array
            elif self.holds(parameter):
                own[name] = self.cut(parameter, array) if array.shape == parameter.shape else array
        self._rank.line.meet("load_param_into_net", "of slices")
        everyone = self._rank.line.gather(own)
        for name, parameter in by_name.items():
            if parts := {rank: x[name] for rank, x in enumerate(everyone) if name in x}:
                found[name] = _whole(parameter, self._layouts[id(parameter)], parts)
        return found


def _home(parameter: Parameter) -> tuple[Layout, int] | None:
    """An optimizer's state lies as its weight does, in the dimensions that it has too."""
    weight = parameter.follows
    if weight is None or (home := _home(weight)) is None:
        return home_of(parameter)
    layout, devices = home
    if parameter.shape == weight.shape:
        return home
    sizes = zip(layout.dims, parameter.shape, weight.shape)
    return layout.with_dims(tuple([axes if a == b else () for axes, a, b in sizes])), devices


def _whole(parameter: Parameter, layout: Layout, parts: Mapping[int, Array]) -> Array:
    if lacking := [rank for rank in layout.ranks if rank not in parts]:
        raise Unsupported(
            f"{parameter.name!r} is loaded on some of the ranks that hold it, but not on "
            f"{show_ranks(lacking)}."
        )
    whole, firsts = np.empty(parameter.shape, parameter.dtype), dict[int, int]()
    for rank, block in zip(layout.ranks, layout.blocks):
        first = firsts.setdefault(block, rank)
        if parts[rank].tobytes() != parts[first].tobytes():
            raise Mismatch(
                f"Ranks {first} and {rank} hold the same slice of {parameter.name!r}, but load "
                "unequal values. Give each rank its own file, of one step and these strategies.",
                operator=parameter.name,
                ranks=(rank,),
            )
        whole[layout.box(parameter.shape, rank)] = parts[rank]
    return whole
