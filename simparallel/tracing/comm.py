"""`spmd`, and the `comm` through which a per-rank function meets the other ranks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from simparallel.arguments import one_of, whole_number
from simparallel.bus import Bus, SimulatedBus
from simparallel.bus.mpi import MpiBus
from simparallel.dtypes import is_float
from simparallel.errors import Unsupported
from simparallel.graph import Graph, Spec, Value
from simparallel.host.sites import user_site
from simparallel.host.types import Array
from simparallel.layout.mesh import Mesh
from simparallel.operators.remote import _Remote
from simparallel.ranks.matching import Match
from simparallel.ranks.posts import Group, Request
from simparallel.ranks.scheduler import Scheduler
from simparallel.ranks.wire import Wire, dimension, resolve, shares
from simparallel.sharded.conversion import as_array, read_only
from simparallel.tracing.evaluate import KernelValues, Values
from simparallel.tracing.tensor import Tensor, lift, load, traced
from simparallel.tracing.tracer import Tracer, active

# From the upstream gradient to the operand's, or to None for zero.
Backward = Callable[[Wire, Array], Array | None]

running: ContextVar[Comm | None] = ContextVar("comm", default=None)


@contextmanager
def apart() -> Iterator[None]:
    """In the block, hand-written collectives are only planned: they meet no other rank."""
    token = running.set(None)
    try:
        yield
    finally:
        running.reset(token)


def spmd(function: Callable[..., Any], mesh: Mesh, *args: Any, bus: str = "simulated") -> list[Any]:
    """Call `function(comm, *args)` once per rank, and list the results from the lowest rank up.

    Ranks take turns in a fixed order. Calls that do not match, or could never finish, raise
    CollectiveError at once. An exception on a rank is raised here, with a note that names the rank.
    All ranks share `args`, so arrays among them are read-only.
    With `bus="mpi"` each process of an MPI job hosts a block of ranks, and all get the whole list.
    """
    if not callable(function):
        raise TypeError(f"spmd takes a function of comm and then a Mesh, not {function!r}.")
    return run_ranks(lambda comm: function(comm, *read_only(args)), mesh, bus_for(mesh, bus))


def bus_for(mesh: Mesh, name: str) -> Bus:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, such as Mesh(dp=2, tp=4), not {mesh!r}.")
    one_of("bus", name, ("simulated", "mpi"))
    return (MpiBus if name == "mpi" else SimulatedBus)(max(mesh.ranks) + 1)


def run_ranks(function: Callable[[Comm], Any], mesh: Mesh, bus: Bus) -> list[Any]:
    scheduler = Scheduler(mesh, bus)

    def enter(rank: int) -> Any:
        comm = Comm(scheduler, rank)
        running.set(comm)
        result = function(comm)
        if inspect.isgenerator(result) or inspect.iscoroutine(result):
            result.close()
            raise TypeError("A per-rank function must be a plain one, with no yield or async.")
        return result

    return scheduler.run(enter)


class Comm:
    """One rank's end of the bus. It has `rank` and `mesh`.

    A `group` is an axis, a tuple of axes (major to minor), a list of ranks, or None for all. An
    array gives a new NumPy array, and a Tensor gives a Tensor that can be differentiated.

    Gradients follow one rule: a value that is the same on all ranks of a group has its whole
    gradient on each. Where such a value enters work that differs by rank, call `sum_gradient`.
    """

    def __init__(self, scheduler: Scheduler, rank: int) -> None:
        self.rank, self.mesh, self._scheduler = rank, scheduler.mesh, scheduler
        self._values: Values | None = None
        # The groups that this rank has named with `create_group`.
        self._named: dict[str, tuple[int, ...]] = {}

    def ranks(self, group: Any = None) -> tuple[int, ...]:
        """The ranks of this rank's group, in order."""
        return self._group(group).ranks

    def size(self, group: Any = None) -> int:
        """The number of ranks in the group."""
        return len(self._group(group).ranks)

    def index(self, group: Any = None) -> int:
        """This rank's place in the group."""
        return self._group(group).index[self.rank]

    def all_reduce(self, x: Any, group: Any = None, op: str = "sum") -> Any:
        """The group's "sum", "mean", "max", "min" or "prod", on every member."""
        members = self._group(group)
        wire, data = self._open(x)
        total = wire.reduce(data, members, op)
        return self._close(
            "all_reduce", wire, x, total, lambda w, g: _through(w, op, members, data, total, g)
        )

    def reduce_scatter(
        self,
        x: Any,
        group: Any = None,
        dim: int = 0,
        op: str = "sum",
        *,
        sizes: Sequence[int] | None = None,
    ) -> Any:
        """This rank's share, along `dim`, of the reduction. Shares are equal, or of `sizes`."""
        members = self._group(group)
        wire, data = self._open(x)
        dim = dimension(dim, data.shape)
        share = wire.reduce(
            data, members, op, dim, shares(data.shape, dim, self.size(group), sizes)
        )

        def backward(wire: Wire, gradient: Array) -> Array:
            gradient = wire.join(gradient, members, dim, uneven=True)[0]
            total = data
            if op not in ("sum", "mean"):
                total = wire.join(share, members, dim, uneven=True)[0]
            return _through(wire, op, members, data, total, gradient)

        return self._close("reduce_scatter", wire, x, share, backward)

    def all_gather(self, x: Any, group: Any = None, dim: int = 0, *, uneven: bool = False) -> Any:
        """The members' arrays joined along `dim`, where with `uneven` their sizes may differ."""
        members = self._group(group)
        wire, data = self._open(x)
        dim = dimension(dim, data.shape)
        whole, match = wire.join(data, members, dim, uneven=uneven)

        def backward(_: Wire, gradient: Array) -> Array:
            start = sum(_sizes(match, dim)[: members.index[self.rank]])
            return gradient.take(np.arange(start, start + data.shape[dim]), dim)

        return self._close("all_gather", wire, x, whole, backward)

    def all_to_all(
        self,
        x: Any,
        group: Any = None,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        sizes: Sequence[int] | None = None,
        uneven: bool = False,
    ) -> Any:
        """Send each member its share along `split_dim`, and join what comes along `concat_dim`."""
        members = self._group(group)
        wire, data = self._open(x)
        divided = dimension(split_dim, data.shape, "split_dim")
        joined = dimension(concat_dim, data.shape, "concat_dim")
        counts = shares(data.shape, divided, len(members.ranks), sizes)
        if divided == joined and (uneven or len(set(counts)) > 1):
            raise Unsupported(
                "An uneven all_to_all within one dimension is not supported; send the pieces "
                "with send(..., wait=False) and recv."
            )
        result, match = wire.join(
            data, members, joined, uneven=uneven, divided=divided, sizes=counts
        )

        def backward(wire: Wire, gradient: Array) -> Array:
            back = counts if divided == joined else _sizes(match, joined)
            return wire.join(gradient, members, divided, uneven=True, divided=joined, sizes=back)[0]

        return self._close("all_to_all", wire, x, result, backward)

    def broadcast(self, x: Any, group: Any = None, root: int = 0) -> Any:
        """The array of the group's member at place `root`. The others may pass None."""
        source = self._member(group, root, "root")
        if x is None and source == self.rank:
            raise ValueError(f"Rank {source} is the root of this broadcast, but passed None.")
        members = self._group(group)
        wire, data = self._open(x) if x is not None else (self._wire(), None)
        result, match = wire.post(Request("broadcast", peer=source), members, data)
        if x is None:
            wire = self._wire(*self._form_of(match[members.index[source]]))
        return self._close(
            "broadcast", wire, x, result, lambda _, g: g if source == self.rank else None
        )

    def send(self, x: Any, to: int, group: Any = None, *, tag: int = 0, wait: bool = True) -> None:
        """Send to rank `to`, or to the member of `group` at that place.

        It returns when the message has been received, as on NCCL, or with `wait=False` at once.
        """
        peer, tag = self._member(group, to, "to"), whole_number(tag, "tag")
        wire, data = self._open(x)
        wire.post(Request("send", peer=peer, tag=tag, wait=bool(wait)), None, data)
        request = Request("recv", peer=peer, tag=f"gradient of {tag}")
        if wire.form == "traced":
            self._close("send", wire, x, data, lambda wire, _: wire.post(request, None, None)[0])

    def recv(self, source: int, group: Any = None, *, tag: int = 0) -> Any:
        """The oldest message with this tag from rank `source`, or from that member of `group`."""
        peer, tag = self._member(group, source, "source"), whole_number(tag, "tag")
        result, (sent, _) = self._wire().post(Request("recv", peer=peer, tag=tag), None, None)
        request = Request("send", peer=peer, tag=f"gradient of {tag}", wait=False)
        wire = self._wire(*self._form_of(sent))
        return self._close(
            "recv", wire, None, result, lambda wire, g: wire.post(request, None, g)[0]
        )

    def barrier(self, group: Any = None) -> None:
        """Wait for the group's other members."""
        self._wire().post(Request("barrier"), self._group(group), None)

    def sum_gradient(self, x: Any, group: Any = None) -> Any:
        """`x` as it is. In the backward pass its gradient is summed over the group."""
        members = self._group(group)
        if not isinstance(x, Tensor) or active() is None:
            return x
        wire, data = self._open(x)
        return self._close("sum_gradient", wire, x, data, lambda w, g: w.reduce(g, members, "sum"))

    def __repr__(self) -> str:
        return f"<Comm: rank {self.rank} of {self.mesh}>"

    def _group(self, group: Any) -> Group:
        return resolve(self._scheduler, self.rank, group)

    def _member(self, group: Any, place: Any, name: str) -> int:
        place, members = whole_number(place, name), self._group(group)
        if group is None:
            if place not in members.index:
                raise ValueError(f"{name}={place} is not a rank of {self.mesh}.")
            return place
        if not 0 <= place < len(members.ranks):
            raise ValueError(f"{name}={place} is not a place in a group of {len(members.ranks)}.")
        return members.ranks[place]

    def _wire(self, form: str = "array", dtype: Any = None) -> Wire:
        return Wire(self._scheduler, self.rank, user_site(), "forward", form, dtype)

    def _form_of(self, post: Any) -> tuple[str, Any]:
        """What arrives is what was sent, but it is traced only if this rank is tracing too."""
        return "tensor" if post.form == "traced" and active() is None else post.form, post.dtype

    def _evaluator(self, tracer: Tracer) -> Values:
        if tracer.settings.devices > 1 or tracer.upstream:
            raise Unsupported(
                "Hand-written collectives run in a rank's own graph, in stand_alone mode; this one "
                "is being sharded or checked."
            )
        if self._values is None or self._values.tracer is not tracer:
            self._values = KernelValues(tracer)
        return self._values

    def _open(self, x: Any) -> tuple[Wire, Any]:
        """An operand's data, and the wire on which to post it."""
        if not isinstance(x, Tensor):
            return self._wire(), as_array(x, "What a rank communicates")
        tracer = active()
        if tracer is None:
            return self._wire("tensor", x.dtype), load(x)
        value = lift(x, tracer)
        wire = self._wire("traced" if is_float(value.dtype) else "tensor", value.dtype)
        return wire._replace(phase=tracer.graph.phase), self._evaluator(tracer).of(value)

    def _close(self, name: str, wire: Wire, x: Any, result: Array, backward: Backward) -> Any:
        """A result in the form in which its operand `x` came, if there was one."""
        if wire.form == "array":
            return result
        tracer = active()
        dtype = wire.dtype if is_float(wire.dtype) else result.dtype
        if tracer is None:
            return Tensor(result, dtype)
        graph, values = tracer.graph, self._evaluator(tracer)
        sent = None if x is None else lift(x, tracer)

        def gradient(dout: Value | None) -> Value | None:
            if wire.form != "traced":
                return None
            upstream = np.zeros_like(result) if dout is None else values.of(dout)
            found = backward(wire._replace(phase="backward"), upstream)
            if found is None or sent is None:
                return None
            return arrival(graph, name, dout, Spec(sent.shape, dtype), lambda: found, None)

        graph.site = wire.site
        value = arrival(graph, name, sent, Spec(result.shape, dtype), lambda: result, gradient)
        return traced(value, tracer)


def arrival(
    graph: Graph,
    name: str,
    sent: Value | None,
    spec: Spec,
    load: Callable[[], Array],
    backward: Callable[[Value | None], Value | None] | None,
) -> Value:
    """Record that a collective turned `sent` into what `load` gives."""

    def refuse(_: Value | None) -> None:
        raise Unsupported(f"A second derivative through {name} is not supported.")

    received = graph.leaf("constant", f"{name} {len(graph.leaves)}", spec, load)
    label, graph.label = graph.label, graph.label or name
    result: Value = _Remote(backward=backward or refuse)(sent or received, received)
    graph.label = label
    return result


def named_groups(comm: Comm) -> dict[str, tuple[int, ...]]:
    """The groups that a rank has named with `create_group`."""
    return comm._named


def evaluate_with(comm: Comm, values: Values) -> None:
    """Let a rank's collectives take their operands from `values`, while its trace lasts."""
    comm._values = values


def with_local_gradient(
    comm: Comm,
    name: str,
    x: Tensor,
    forward: Callable[[Array], Array],
    backward: Callable[[Array, Array, Array], Array],
) -> Any:
    """A collective `forward(data)`, whose `backward(data, result, upstream)` asks no other rank."""
    wire, data = comm._open(x)
    result = forward(data)
    return comm._close(name, wire, x, result, lambda _, upstream: backward(data, result, upstream))


def _sizes(match: Match, dim: int) -> tuple[int, ...]:
    return tuple([post.shape[dim] for post in match if post.shape])


def _through(
    wire: Wire, op: str, group: Group, term: Array, total: Array, gradient: Array
) -> Array:
    """The gradient of one term of a reduction. Ranks that tie for an extreme share its gradient."""
    if op == "prod":
        if not term.all():
            raise Unsupported("The gradient of a product over ranks is not supported at a zero.")
        gradient = gradient * (total / term)
    elif op == "mean":
        gradient = gradient / len(group.ranks)
    elif op != "sum":
        wins = term == total
        winners = wire._replace(dtype=None).reduce(wins.astype(np.int32), group, "sum")
        gradient = np.where(wins, gradient / np.maximum(winners, 1), 0)
    return np.asarray(gradient, term.dtype)
