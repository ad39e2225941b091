"""Faults injected into the bus, with which a test can be shown to be able to fail."""

from __future__ import annotations

import operator as operators
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from simparallel.bus.bus import KINDS, Bus, Cause, Collective, Event, Shards, interceptor
from simparallel.errors import Unsupported
from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.layout import part

FAULTS = ("drop", "duplicate", "reorder", "wrong_group", "wrong_reduction", "corrupt")
_REDUCING = ("all_reduce", "reduce_scatter", "reduce")
# Only scripts that call collectives by hand have these.
_ROOTED = ("reduce", "gather", "scatter")


@dataclass
class Injection:
    """What `inject_fault` has done so far.

    `met` counts the collectives that the fault could strike. `event` is the one that it struck,
    or None; `rank` is the rank at fault, and `changed` lists the ranks that got other bits for it.
    """

    fault: str
    met: int = 0
    event: Event | None = None
    rank: int | None = None
    changed: tuple[int, ...] = ()


@contextmanager
def inject_fault(
    fault: str,
    *,
    collective: str | None = None,
    operator: str | None = None,
    phase: str | None = None,
    rank: int | None = None,
    nth: int = 0,
) -> Iterator[Injection]:
    """Inside this block, one collective goes wrong, once.

    `fault` is "drop", "duplicate", "reorder", "wrong_group", "wrong_reduction" or "corrupt". It
    strikes collective number `nth`, from 0, among those that it can apply to and that have this
    `collective` kind, `operator` and `phase`. `rank` is at fault; by default the last that can be.
    """
    for name, value, options in (
        ("fault", fault, FAULTS),
        ("collective", collective or KINDS[0], KINDS + _ROOTED),
        ("phase", phase or "forward", ("forward", "backward", "update")),
    ):
        if value not in options:
            raise ValueError(f"{name} must be one of {', '.join(options)}, not {value!r}.")
    if not isinstance(operator, str | None):
        raise TypeError(f"operator must be a path in the network, such as 'fc1', not {operator!r}.")
    if min(operators.index(nth), operators.index(rank or 0)) < 0:
        raise ValueError(f"nth and rank must be at least 0, not {nth} and {rank}.")
    if interceptor.get():
        raise Unsupported("Only one fault can be injected at a time.")
    injection = Injection(fault)

    def carry(bus: Bus, planned: Collective, shards: Shards, cause: Cause) -> tuple[Shards, int]:
        if len(bus.hosted) < bus.devices:
            raise Unsupported("Faults are injected only on the simulated bus.")
        if rank is not None and rank >= bus.devices:
            raise ValueError(f"There is no rank {rank} among {bus.devices} to inject a fault at.")
        clean, size = bus.carry(planned, shards)
        wanted = zip((collective, operator, phase), (planned.kind, *cause))
        if injection.event or planned.kind == "slice" or any(a and a != b for a, b in wanted):
            return clean, size
        members = sorted({member for group in planned.groups for member in group}, reverse=True)
        strike = _strike_exchange if planned.routes else _strike_group
        for victim in members if rank is None else {rank} & {*members}:
            with np.errstate(all="ignore"):
                faulty = strike(fault, victim, bus, planned, shards, clean)
            if faulty is None:
                continue
            injection.met += 1
            if injection.met <= nth:
                break
            injection.event = planned.event(size, cause)
            injection.rank, injection.changed = victim, _changed(clean, faulty)
            return faulty, size
        return clean, size

    token = interceptor.set(carry)
    try:
        yield injection
    finally:
        interceptor.reset(token)


def _strike_group(
    fault: str, victim: int, bus: Bus, planned: Collective, shards: Shards, clean: Shards
) -> Shards | None:
    """The results of a collective that goes wrong at one rank; None if it cannot go wrong so."""
    group = next(group for group in planned.groups if victim in group)
    own, reduces = shards[victim], planned.kind in _REDUCING

    def rerun(sent: Shards = shards, **changes: Any) -> Shards:
        return bus.carry(replace(planned, **changes), sent)[0]

    if fault == "corrupt":
        return _with(clean, victim, _corrupted(clean[victim])) if clean[victim].size else None
    if not own.size or len(group) < 2 or (planned.kind == "broadcast" and victim != group[0]):
        return None
    twin = next((r for r in group if r != victim and shards[r].shape == own.shape), None)
    if fault == "drop":
        neutral: Any = np.full_like(own, planned.reduction == "prod")
        if reduces and planned.reduction in ("max", "min"):
            neutral = shards[twin] if twin is not None else neutral
        return rerun(_with(shards, victim, neutral))
    if fault == "duplicate":
        if reduces:
            twice: Any = {"sum": own + own, "prod": own * own}.get(planned.reduction, own)
            return rerun(_with(shards, victim, twice))
        return None if twin is None else rerun(_with(shards, twin, own))
    if fault == "reorder":
        if twin is not None and planned.kind in ("all_gather", "all_to_all"):
            return rerun(_with(_with(shards, victim, shards[twin]), twin, own))
        return rerun(_with(shards, victim, _halves_swapped(own))) if own.size > 1 else None
    if fault == "wrong_reduction":
        if not reduces:
            return None
        other = rerun(reduction="min" if planned.reduction == "max" else "max")
        return [new if r in group else old for r, (old, new) in enumerate(zip(clean, other))]
    for others in planned.groups:
        stranger = others[group.index(victim)] if len(others) == len(group) else victim
        if stranger != victim and shards[stranger].shape == own.shape:
            mixed = rerun(_with(_with(shards, victim, shards[stranger]), stranger, own))
            if mixed[victim].shape == mixed[stranger].shape:
                return _with(_with(mixed, victim, mixed[stranger]), stranger, mixed[victim])
    if planned.kind != "all_reduce":
        return None
    rest = [other for other in planned.groups if other is not group]
    return rerun(groups=(*rest, (victim,), tuple([r for r in group if r != victim])))


def _strike_exchange(
    fault: str, victim: int, bus: Bus, planned: Collective, shards: Shards, clean: Shards
) -> Shards | None:
    """The results of an exchange in which one piece that `victim` receives goes wrong."""
    pieces = [
        piece for route in planned.routes if route.receiver == victim for piece in route.pieces
    ]
    piece = next((piece for piece in pieces if piece.sender != victim), None)
    if piece is None or fault == "wrong_reduction":
        return None
    received = np.array(clean[victim])
    place = part(received, piece.target)
    alike = [
        part(received, other.target)
        for other in pieces
        if other is not piece and part(received, other.target).shape == place.shape
    ]
    strangers = [
        shard
        for shard in shards
        if shard is not None
        and shard is not shards[piece.sender]
        and shard.shape == shards[piece.sender].shape
    ]
    if fault == "drop":
        place[...] = 0
    elif fault == "corrupt":
        place[...] = _corrupted(place)
    elif fault == "duplicate" and alike:
        alike[0][...] = place
    elif fault == "reorder" and alike:
        place[...], alike[0][...] = alike[0].copy(), place.copy()
    elif fault == "reorder" and place.size > 1:
        place[...] = _halves_swapped(place)
    elif fault == "wrong_group" and strangers:
        place[...] = part(strangers[0], piece.source)
    else:
        return None
    return _with(clean, victim, received)


def _with(shards: Shards, rank: int, array: Array) -> Shards:
    return [*shards[:rank], frozen(np.array(array, order="C")), *shards[rank + 1 :]]


def _corrupted(array: Array) -> Array:
    """A copy whose middle element is plainly another number."""
    flat = array.flatten()
    value = flat[flat.size // 2]
    if array.dtype.kind in "iub":
        flat[flat.size // 2] = value ^ array.dtype.type(1)
    else:
        flat[flat.size // 2] = -2 * value if value and np.isfinite(value) else 1
    return flat.reshape(array.shape)


def _halves_swapped(array: Array) -> Array:
    """A message whose two packets arrive in the wrong order."""
    return np.roll(array.ravel(), array.size // 2).reshape(array.shape)


def _changed(clean: Shards, faulty: Shards) -> tuple[int, ...]:
    """The sign of a NaN is no change."""
    return tuple(
        rank
        for rank, (a, b) in enumerate(zip(clean, faulty))
        if a is not None and a.tobytes() != b.tobytes() and not _differ_in_nans_alone(a, b)
    )


def _differ_in_nans_alone(a: Array, b: Array) -> bool:
    if a.shape != b.shape:
        return False
    numbers = (a == a) | (b == b)
    return a[numbers].tobytes() == b[numbers].tobytes()
