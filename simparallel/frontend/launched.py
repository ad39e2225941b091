"""What a script's ranks, each in a process of its own, do to run a job together."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel.errors import CollectiveError, Mismatch
from simparallel.graph import Graph, Leaf, Spec, Value
from simparallel.host.types import Array
from simparallel.layout import Layout
from simparallel.layout.names import show_ranks
from simparallel.planner import dataset
from simparallel.planner.settings import Settings
from simparallel.ranks.forked.host import Service
from simparallel.ranks.forked.link import Link
from simparallel.report import Plan
from simparallel.tracing.comm import Comm, running
from simparallel.tracing.forked import Line
from simparallel.tracing.job import input_name, is_data
from simparallel.tracing.parameter import Parameter, revision
from simparallel.tracing.tensor import Tensor, load

CLAIMS = "claims"
_SAME_START = "Give every rank the same seed with set_seed, or set parameter_broadcast=True."
_DRAWS = ".draws"

# This process, if it is one of a script's ranks.
rank: Rank | None = None


class Claims(Service):
    """Tells the first rank that comes with a job that it is the one to check it."""

    def __init__(self) -> None:
        self._claimed: set[str] = set()
        self._answers: dict[int, Any] = {}

    def hear(self, rank: int, question: Any) -> None:
        self._answers[rank] = question not in self._claimed
        self._claimed.add(question)

    def answers(self) -> dict[int, Any]:
        answers, self._answers = self._answers, {}
        return answers


class Replica(NamedTuple):
    """Digests of a weight that a rank trains in data_parallel: before its first step, and last."""

    name: str
    first: str
    last: str


def digest(item: Any) -> str:
    data = np.ascontiguousarray(item).tobytes() if isinstance(item, np.ndarray) else repr(item)
    return hashlib.sha1(data.encode() if isinstance(data, str) else data).hexdigest()[:12]


class Rank:
    """Making one makes this process a rank, whose hand-written collectives run."""

    def __init__(self, link: Link) -> None:
        global rank
        rank, self.index, self._link, self.line = self, link.rank, link, Line(link)
        self.comm = Comm(self.line, link.rank)
        running.set(self.comm)
        # The parameters on which the ranks agreed, each with its revision then.
        self._agreed: weakref.WeakValueDictionary[tuple[int, Any], Parameter]
        self._agreed = weakref.WeakValueDictionary()
        self._trained: dict[int, tuple[Parameter, str]] = {}

    def claims(self, job: Any) -> bool:
        """Whether no other rank has had a job of this description."""
        return bool(self._link.ask(CLAIMS, digest(job), "about to check a job"))

    def joined(self, name: str, inputs: Sequence[Any], settings: Settings) -> tuple[Any, ...]:
        """The global inputs, of which each rank has given the part that the dataset leaves it."""
        shown = [f"{x.dtype}{list(x.shape)}" if is_data(x) else type(x).__name__ for x in inputs]
        self.line.meet("job", f"{name}({', '.join(shown)})")
        places = [index for index, item in enumerate(inputs) if is_data(item)]
        everyone = self.line.gather([load(inputs[index]) for index in places])
        layouts = dataset.rank_layouts([inputs[index].shape for index in places], settings)
        size, found = settings.stage_devices, list(inputs)
        for number, (index, layout) in enumerate(zip(places, layouts)):
            arrays = [given[number] for given in everyone]
            shape = tuple(np.multiply(arrays[0].shape, layout.splits).astype(int).tolist())
            # Every stage of a pipeline reads the same data.
            parts = [(layout.box(shape, r % size), array) for r, array in enumerate(arrays)]
            remedy = (
                f"With dataset_strategy={settings.dataset_strategy!r} on {size} ranks"
                f"{' a stage' if size < len(arrays) else ''}, they must be given the same data."
            )
            whole = Spec(shape, arrays[0].dtype)
            found[index] = Tensor(
                _assembled(whole, dict(enumerate(parts)), input_name(index), remedy)
            )
        return tuple(found)

    def agree(self, plan: Plan, *, broadcast: bool) -> None:
        """Require one graph of all ranks, and make each parameter of the slices that they hold."""
        graph = plan.partition.graph
        calls, digests = zip(*self.line.gather((_calls(graph), self._unagreed(graph))))
        _require_same_calls(calls)
        names = [name for name in graph.state if len({found.get(name) for found in digests}) > 1]
        if not names:
            return
        leaves = [graph.state[name] for name in names]
        everyone = self.line.gather([leaf.load() for leaf in leaves])
        for number, leaf in enumerate(leaves):
            arrays = [given[number] for given in everyone]
            if not (broadcast or _drawn_alike(leaf)):
                arrays = [
                    _of_slices(leaf.value, plan.partition.home(leaf.value), arrays, leaf.name)
                ]
            _parameter(leaf).set_data(arrays[0])

    def _unagreed(self, graph: Graph) -> dict[str, str]:
        return {
            name: digest(leaf.load())
            for name, leaf in graph.state.items()
            if _key(_parameter(leaf)) not in self._agreed
        }

    def note_agreed(self, graph: Graph) -> None:
        """All ranks have taken the same step, so these parameters need no comparing."""
        parameters = [_parameter(leaf) for leaf in graph.state.values()]
        self._agreed = weakref.WeakValueDictionary({_key(x): x for x in parameters})

    def begin_training(self, graph: Graph, *, broadcast: bool) -> None:
        """In data_parallel: note the weights that a graph is the first to differentiate."""
        weights = [graph.state[x.key] for x in graph.results if x.role == "grad"]
        new = [_parameter(x) for x in weights if id(x.variable) not in self._trained]
        if new and broadcast:
            self.line.meet("parameter_broadcast", ", ".join(x.name for x in new[:3]))
            state = [_parameter(leaf) for leaf in graph.state.values()]
            for parameter in state:
                if id(parameter) not in self._trained and not parameter.name.endswith(_DRAWS):
                    parameter.set_data(self.comm.broadcast(parameter.load()))
        for parameter in new:
            self._trained[id(parameter)] = parameter, digest(parameter.load())

    def replicas(self) -> list[Replica]:
        return [Replica(x.name, first, digest(x.load())) for x, first in self._trained.values()]


def require_replicas(everyone: Sequence[Sequence[Replica]]) -> None:
    """In data_parallel all ranks train one model. MindSpore lets their weights drift in silence."""
    causes = {
        "first": ("begin", _SAME_START),
        "last": (
            "end",
            "Pass the gradients through nn.DistributedGradReducer, and update alike on all ranks.",
        ),
    }
    for moment, (verb, remedy) in causes.items():
        for place, own in enumerate(everyone[0]):
            others = {r: x[place] for r, x in enumerate(everyone) if place < len(x)}
            ranks = [
                r
                for r, other in others.items()
                if other.name == own.name and getattr(other, moment) != getattr(own, moment)
            ]
            if ranks:
                raise Mismatch(
                    f"In data_parallel the ranks {verb} with unequal weights: {own.name!r} on "
                    f"{show_ranks(ranks)} differs from rank 0's. {remedy}",
                    operator=own.name,
                    ranks=tuple(ranks),
                )


def _parameter(leaf: Leaf) -> Parameter:
    assert isinstance(leaf.variable, Parameter)
    return leaf.variable


def _key(parameter: Parameter) -> tuple[int, Any]:
    return id(parameter), revision(parameter)


def _drawn_alike(leaf: Leaf) -> bool:
    """MindSpore seeds a lazy initializer by the slice, and shares a random operator's seed."""
    return _parameter(leaf).drawn_per_slice or leaf.name.endswith(_DRAWS)


def _calls(graph: Graph) -> list[str]:
    """A graph in words, with a digest of all that it takes from the rank's Python code."""
    constants = {x.value: digest(x.load()) for x in graph.leaves if x.kind == "constant"}
    return [
        f"{node}: {node.op!r}"
        + (f" with strategy {node.strategy}" if node.strategy else "")
        + "".join(f" of the constant {constants[x]}" for x in node.inputs if x in constants)
        for node in graph.nodes
    ]


def _require_same_calls(calls: Sequence[list[str]]) -> None:
    if others := [r for r, own in enumerate(calls) if own != calls[0]]:
        pairs = zip([*calls[0], "nothing more"], [*calls[others[0]], "nothing more"])
        ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        raise CollectiveError(
            f"The ranks run different jobs, where one graph is to be sharded over them all: that "
            f"of {show_ranks(others)} is not rank 0's.\n  rank 0: {ours}\n"
            f"  rank {others[0]}: {theirs}"
        )


def _of_slices(value: Value, layout: Layout, arrays: Sequence[Array], name: str) -> Array:
    """Each rank keeps its slice of its own array."""
    boxes = {r: layout.box(value.shape, r) for r in layout.ranks}
    parts = {r: (box, arrays[r][box]) for r, box in boxes.items()}
    return _assembled(Spec(value.shape, value.dtype), parts, repr(name), _SAME_START)


def _assembled(spec: Spec, parts: dict[int, tuple[Any, Array]], what: str, remedy: str) -> Array:
    """The whole of the ranks' boxes. Ranks that have the same box must have the same values."""
    whole, holders = np.empty(*spec), dict[str, list[int]]()
    for index, (box, array) in parts.items():
        holders.setdefault(repr(box), []).append(index)
        whole[box] = array
    for first, *others in holders.values():
        if ranks := [r for r in others if digest(parts[r][1]) != digest(parts[first][1])]:
            raise Mismatch(
                f"The ranks' copies of {what} are unequal: that of {show_ranks(ranks)} differs "
                f"from rank {first}'s. {remedy}",
                ranks=tuple(ranks),
            )
    return whole
