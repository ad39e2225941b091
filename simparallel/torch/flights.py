"""A rank's calls that are in flight. Each completes as late as its backend allows."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType

import numpy as np

from simparallel.host.types import Array
from simparallel.ranks.forked import link as links
from simparallel.ranks.forked.frames import is_ours, user_sites
from simparallel.ranks.forked.messages import Delivery
from simparallel.ranks.posts import Post, show_sites
from simparallel.torch import memory
from simparallel.torch.patching import is_torchs

# Files that only pass a script's call on.
_GO_BETWEENS = {
    "distributed_c10d.py",
    "c10d_logger.py",
    "overrides.py",
    "_device.py",
    "_ops.py",
    "eval_frame.py",
    "contextlib.py",
    "typing_extensions.py",
    "warnings.py",
}


@dataclass(eq=False)
class Flight:
    """One call. `inputs` and `outputs` are views of its tensors; `adjust` mends what arrives.

    Flights with the same `stream` complete in order, as those of one NCCL communicator do.
    """

    post: Post
    inputs: list[Array]
    outputs: list[Array]
    stream: object = None
    adjust: Callable[[Array], Array] | None = None
    # A group of one rank has its result at once.
    delivery: Delivery | None = None
    sender: int = -1
    # What each buffer must still hold at the wait.
    sealed: list[tuple[Array, Array]] = field(default_factory=list)
    poisoned: list[Array] = field(default_factory=list)


# The calls that have not been waited for, oldest first, and those of them that the script made.
pending: dict[Flight, None] = {}
guarded: dict[Flight, None] = {}
# Each is shown every call.
watchers: list[Callable[[Post], None]] = []


def link() -> links.Link:
    if links.current is None:
        raise RuntimeError(
            "This process was started by a rank, as a DataLoader's worker is, and cannot use the "
            "rank's process groups."
        )
    return links.current


def caller() -> FrameType:
    """The frame that asked `torch.distributed` for the present call."""
    frame = sys._getframe(1)
    while frame.f_back and (
        is_ours(path := frame.f_code.co_filename) or os.path.basename(path) in _GO_BETWEENS
    ):
        frame = frame.f_back
    return frame


def make_way(inputs: Sequence[Array], outputs: Sequence[Array], stream: object, kind: str) -> None:
    """Before a new call: complete the calls ahead of it on its stream that use its buffers."""
    for flight in list(guarded):
        clash = _overlap(inputs, flight.poisoned) or _overlap(outputs, _buffers(flight))
        if not clash or flight not in guarded:
            continue
        if stream is None or flight.stream != stream:
            _fail_touched(flight, f"passed its buffer to {kind}")
        complete([flight])


def start(flight: Flight, *, asynchronous: bool) -> None:
    """Torch's own modules are trusted to wait. The script's buffers are poisoned and sealed."""
    pending[flight] = None
    for watcher in watchers:
        watcher(flight.post)
    if not asynchronous or is_torchs(caller()):
        return
    guarded[flight] = None
    in_place = flight.post.request.kind == "all_gather"
    for output in flight.outputs:
        if not (in_place and _overlap([output], flight.inputs)):
            output[...] = 1 if flight.post.dtype.kind == "b" else _all_bits(output)
            flight.poisoned.append(output)
    flight.sealed = [(view, view.copy()) for view in _buffers(flight)]


def _all_bits(view: Array) -> object:
    """A NaN in every float format."""
    return np.nan if view.dtype.kind == "c" else np.iinfo(view.dtype).max


def _buffers(flight: Flight) -> list[Array]:
    return flight.inputs + flight.outputs


def complete(flights: Iterable[Flight]) -> None:
    """Wait for these calls and those ahead of them, and write their results."""
    due = _with_those_ahead([flight for flight in flights if flight in pending])
    link().wait(flight.post.serial for flight in due if flight.delivery is None)
    for flight in due:
        for view, before in flight.sealed:
            if view.tobytes() != before.tobytes():
                _fail_touched(flight, "changed its buffer, as was found")
    for flight in due:
        del pending[flight]
        guarded.pop(flight, None)
        data, flight.sender = flight.delivery or link().take(flight.post.serial)
        if flight.outputs and data is not None:
            memory.fill(flight.outputs, flight.adjust(data) if flight.adjust else data)
        flight.inputs, flight.outputs, flight.sealed, flight.poisoned = [], [], [], []
        flight.delivery = None


def _with_those_ahead(flights: list[Flight]) -> list[Flight]:
    latest = {x.stream: x.post.serial for x in flights if x.stream is not None}
    batches = {x.post.batch for x in flights} - {None}
    return [
        flight
        for flight in list(pending)
        if flight in flights
        or flight.post.serial < latest.get(flight.stream, -1)
        or flight.post.batch in batches
    ]


def has_arrived(flight: Flight) -> bool:
    return flight not in pending or bool(flight.delivery) or link().has(flight.post.serial)


def synchronize() -> None:
    """Complete all that runs on the device."""
    if on_device := [flight for flight in pending if flight.stream is not None]:
        complete(on_device)


def finish() -> None:
    """At a rank's end. Torch leaves unused functional collectives behind; a script must not."""
    for flight in guarded:
        link().fail(f"ended with a call that was never waited for: {flight.post}.")
    complete(list(pending))


def touch(view: Array, action: str, *, writes: bool) -> None:
    """Report an operator's use of memory that a call in flight still owns."""
    for flight in guarded:
        if _overlap([view], _buffers(flight) if writes else flight.poisoned):
            _fail_touched(flight, f"{'wrote' if writes else 'read'} its buffer with {action}")


def _overlap(these: Sequence[Array], those: Sequence[Array]) -> bool:
    return any(np.shares_memory(this, that) for this in these for that in those)


def _fail_touched(flight: Flight, deed: str) -> None:
    link().fail(
        f"never waited for {flight.post}, and {deed}{show_sites(user_sites())}. "
        "Call wait() on its handle first."
    )
