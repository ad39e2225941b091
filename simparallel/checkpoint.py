"""save and load: state by name and in global shapes, so that any sharding can resume it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from simparallel.api import Simulation, runner_of
from simparallel.dtypes import is_float
from simparallel.errors import Unsupported
from simparallel.frontend.cell import Cell
from simparallel.frontend.primitives.random import DRAWS, new_count
from simparallel.frontend.state import made_counts, made_places, state_of
from simparallel.host import tensor_files
from simparallel.host.tensor_files import Location, TensorFile
from simparallel.host.types import Array
from simparallel.tracing.holding import contained
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.stepping import JobRunner


class _Entry(NamedTuple):
    parameter: Any
    fetch: Callable[[], Array]


def save(path: Location, *holders: Simulation | Cell) -> None:
    """Write parameters, optimizer state and moving statistics to a safetensors file.

    `holders` is one Simulation, or cells such as a network and its optimizer. The file is replaced
    whole or not at all. With bus="mpi" every process calls this, and the first one writes.
    """
    entries, runner = _state(path, holders)
    _require_nothing_hidden(_cells(holders), entries)
    for name, count in made_counts(*_cells(holders)).items():
        entries.setdefault(name, _Entry(count, count.load))
    if (suffix := os.path.splitext(path)[1].lower()) in (".npz", ".npy", ".ckpt"):
        raise ValueError(f"A checkpoint is a safetensors file, which {suffix} would misname.")
    bus = runner.bus if runner else None
    writes = bus is None or 0 in bus.hosted
    with bus.together() if bus else nullcontext():
        arrays = {}
        for name, entry in entries.items():
            array = entry.fetch()
            if writes:
                arrays[name] = array
        if writes:
            tensor_files.write(path, arrays)


def load(path: Location, *holders: Simulation | Cell, strict: bool = True) -> list[str]:
    """Read a checkpoint, or plain .npz or safetensors weights, by name. Returns the names set.

    `holders` is as for `save`. Each of their tensors must be in the file, unless `strict` is
    False; the file may hold others. If anything is wrong, nothing changes.
    """
    entries, runner = _state(path, holders)
    together = runner.bus.together() if runner else nullcontext()
    with together, tensor_files.opened(path) as file:
        if not file.versioned:  # plain weights say nothing of random draws
            entries = {k: x for k, x in entries.items() if k in file.names or not k.endswith(DRAWS)}
        missing = [name for name in entries if name not in file.names]
        if missing and (strict or len(missing) == len(entries)):
            advice = " Pass strict=False to load the rest." if len(missing) < len(entries) else ""
            raise ValueError(
                f"{path} lacks {_some(missing)}. Its other tensors are: "
                f"{_some(sorted(file.names - entries.keys())) or 'none'}.{advice}"
            )
        # A cell that has not run does not know yet which random primitives its construct makes.
        places = made_places(file.names - entries.keys(), *_cells(holders))
        for name, (counts, key) in places.items():
            count = counts.get(key, new_count(0))
            entries[name] = _Entry(count, count.load)
        arrays = {
            name: _fitting(path, file, name, entry.parameter)
            for name, entry in entries.items()
            if name in file.names
        }
    names = list(arrays)
    if runner:
        runner.assign(arrays)
    else:
        for name in names:
            entries[name].parameter.set_data(arrays.pop(name))
    for name, (counts, key) in places.items():
        counts[key] = entries[name].parameter
    return names


def _cells(holders: tuple[Any, ...]) -> list[Cell]:
    return [holder for holder in holders if isinstance(holder, Cell)]


def _require_nothing_hidden(cells: list[Cell], entries: dict[str, _Entry]) -> None:
    """Refuse to leave out a parameter that a cell holds in an object that nothing searches."""
    saved = {id(entry.parameter) for entry in entries.values()}
    for path, cell in [pair for holder in cells for pair in holder.cells_and_names()]:
        for name, item in vars(cell).items():
            for _, held in contained(name, _contents(item), (Cell, Parameter)):
                found = held.get_parameters() if isinstance(held, Cell) else [held]
                if lost := [x.name for x in found if id(x) not in saved]:
                    raise Unsupported(
                        f"The checkpoint would lack {_some(lost)}, which {path or cell.cls_name}."
                        f"{name} holds in a {type(item).__name__}. Use a list, a dict or a "
                        "dataclass."
                    )


def _contents(item: Any) -> Any:
    """What an array of objects holds, or an instance of one of the user's own classes."""
    if isinstance(item, np.ndarray) and item.dtype == object:
        return item.ravel().tolist()
    own = type(item).__module__.partition(".")[0] not in ("builtins", "simparallel")
    return getattr(item, "__dict__", {}) if own and not isinstance(item, Cell) else {}


def _state(path: Any, holders: tuple[Any, ...]) -> tuple[dict[str, _Entry], JobRunner | None]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the file's path, not a {type(path).__name__}.")
    if len(holders) == 1 and isinstance(holders[0], Simulation):
        runner = runner_of(holders[0])
        return {name: _Entry(*pair) for name, pair in runner.state().items()}, runner
    if not holders or not all(isinstance(holder, Cell) for holder in holders):
        raise TypeError("After the path come one Simulation, or a network and its optimizer.")
    parameters: dict[str, Parameter] = {}
    for parameter in state_of(*holders):
        if parameters.setdefault(parameter.name, parameter) is not parameter:
            raise ValueError(
                f"Two parameters are named {parameter.name!r}. Give each network, with its "
                "optimizer, a file of its own."
            )
    return {name: _Entry(found, found.load) for name, found in parameters.items()}, None


def _fitting(path: Location, file: TensorFile, name: str, parameter: Any) -> Array:
    """Plain weights may be floats of another width. A checkpoint must restore the very bits."""
    array = file.read(name)
    convertible = not file.versioned and is_float(array.dtype) and is_float(parameter.dtype)
    if array.shape != parameter.shape or not (convertible or array.dtype == parameter.dtype):
        raise ValueError(
            f"{name!r} is {array.dtype}{list(array.shape)} in {path}, but "
            f"{parameter.dtype}{list(parameter.shape)} here."
        )
    if array.dtype == parameter.dtype:
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(parameter.dtype)
    if (np.isfinite(converted) != np.isfinite(array)).any():
        raise ValueError(f"{name!r} in {path} has values that {parameter.dtype} cannot hold.")
    return converted


def _some(names: Iterable[str]) -> str:
    listed = list(map(repr, names))
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")
