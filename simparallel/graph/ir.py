"""Values, nodes and the graph that records them in trace order."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Protocol

from simparallel.dtypes import DType
from simparallel.graph.rule import MAX_NDIM, Rule
from simparallel.host.sites import show_site
from simparallel.host.types import Array, Shape

MAX_NODES = 500_000


class Spec(NamedTuple):
    """A tensor's global shape and dtype."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Value:
    """One tensor in a graph: a leaf, or an output of `node`.

    `like` asks for the layout of another value, as a gradient does of what it differentiates.
    """

    __slots__ = ("dtype", "like", "ndim", "node", "shape")
    # Filled by the element-wise operators, so that gradients read as formulas.
    arithmetic: ClassVar[dict[str, Callable[..., Value]]] = {}

    def __init__(self, shape: Shape, dtype: DType, node: Node | None = None) -> None:
        self.shape, self.dtype, self.node = shape, dtype, node
        self.ndim = len(shape)
        self.like: Value | None = None

    def __repr__(self) -> str:
        return f"Value({self.shape}, {self.dtype})"

    def __neg__(self) -> Value:
        return self.arithmetic["Neg"](self)

    def __add__(self, other: Value | float) -> Value:
        return self.arithmetic["Add"](self, other)

    def __sub__(self, other: Value | float) -> Value:
        return self.arithmetic["Sub"](self, other)

    def __rsub__(self, other: float) -> Value:
        return self.arithmetic["Sub"](other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self.arithmetic["Mul"](self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.arithmetic["RealDiv"](self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.arithmetic["RealDiv"](other, self)

    __radd__ = __add__
    __rmul__ = __mul__


class Variable(Protocol):
    """State that outlives a step. `follows` is the parameter whose layout optimizer state takes."""

    name: str
    requires_grad: bool
    follows: Any

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    def load(self) -> Array: ...


@dataclass(eq=False, slots=True)
class Leaf:
    """A value that comes from outside. `load` fetches it, and only a run calls that.

    `kind` is "input", "state", "constant", "upstream" (a random gradient, in checks) or "copies".
    That last counts the ranks that hold each slice of the parameter that it is `like`. It loads
    as 1, and a partition supplies the count.
    """

    kind: str
    name: str
    value: Value
    load: Callable[[], Array]
    variable: Variable | None = None

    @property
    def key(self) -> tuple[str, str]:
        """What it is known by in every trace of one network."""
        return self.kind, self.name


@dataclass(eq=False, slots=True)
class Result:
    """A value that a step hands back: an "output", "grad", "input_grad", "state" or "guard"."""

    role: str
    key: Any
    value: Value
    like: Value | None = None


class Node:
    """One application of an operator.

    `name` is its unique path in the network, and `owner` that of the forward node behind it.
    `follows` says that, given no strategy, it takes its operands' layouts. `adjoint` links a
    backward node to the node it differentiates.
    """

    __slots__ = (
        "adjoint",
        "attributes",
        "follows",
        "inputs",
        "kind",
        "name",
        "op",
        "out_strategy",
        "outputs",
        "owner",
        "phase",
        "rule",
        "site",
        "strategy",
    )

    def __init__(self, op: Any, rule: Rule, inputs: tuple[Value, ...], graph: Graph) -> None:
        self.op, self.rule, self.inputs = op, rule, inputs
        self.outputs: tuple[Value, ...] = ()
        self.kind = type(op).__name__
        self.name, self.site = graph.name_for(self.kind), graph.site
        self.owner = self.name.partition("/grad/")[0]
        self.phase, self.adjoint = graph.phase, graph.adjoint
        self.follows: bool = op.follows or graph.phase != "forward"
        self.strategy: Any = None
        self.out_strategy: Any = None
        self.attributes = graph.attributes

    def __str__(self) -> str:
        path = "" if self.name == self.kind else f" '{self.name}'"
        return f"{self.kind}{path}{show_site(self.site)}"


@dataclass(eq=False, slots=True)
class Adjoint:
    """The backward nodes of one forward node, with the gradients they take and give."""

    forward: Node
    upstream: Sequence[Value | None]
    # The values whose gradients are taken. A rule may leave out those of other inputs.
    wanted: Container[Value]
    nodes: Sequence[Node] = ()
    gradients: Sequence[Value | None] = ()


_current: ContextVar[Graph | None] = ContextVar("graph", default=None)


def current() -> Graph:
    """The graph that is being traced."""
    graph = _current.get()
    if graph is None:
        raise TypeError("This tensor belongs to a trace that has ended.")
    return graph


_KIND = attrgetter("kind")


class Graph:
    """Nodes in trace order. While it is entered, applying an operator adds to it.

    A write to a variable makes a new version; the last one is committed when a step ends.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._traced = self.nodes  # with those that `finish` drops
        self.leaves: list[Leaf] = []
        self.results: list[Result] = []
        self.state: dict[str, Leaf] = {}
        self.versions: dict[str, list[Value]] = {}
        self.writes = 0
        # Where nodes are being added: they copy these.
        self.scope, self.label = "", ""
        self.site: tuple[str, int] | None = None
        self.phase = "forward"
        self.adjoint: Adjoint | None = None
        self.attributes: dict[str, Any] = {}
        # The outputs that were differentiated, and the nodes that produced them.
        self.losses: list[Value] = []
        self.differentiated: set[Node] = set()
        # The pipeline stage of each node that was traced inside a cell that has one.
        self.stages: dict[Node, int] = {}
        self._names: dict[str, int] = {}
        self._tokens: list[Token[Graph | None]] = []

    def __enter__(self) -> Graph:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._tokens.pop())

    def name_for(self, kind: str) -> str:
        # The casts and constants that an operator adds for itself do not take its label.
        name = self.scope + (self.label if self.label and kind not in ("Cast", "Fill") else kind)
        count = self._names[name] = self._names.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"

    def add(self, op: Any, inputs: tuple[Value, ...]) -> Node:
        if len(self.nodes) >= MAX_NODES:
            raise ValueError(
                f"A step has at most {MAX_NODES:,} operators, backward ones included. "
                f"{type(op).__name__}{show_site(self.site)} is one more: does a loop never end?"
            )
        try:
            rule = op.rule(*inputs)
            shapes = rule.bind(inputs)
            dtypes = op.dtypes(*inputs)
            if rule.form.invents:
                for shape in shapes:
                    check_shape(shape)
        except (ValueError, TypeError) as error:
            given = ", ".join(f"{value.dtype}{list(value.shape)}" for value in inputs)
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(
                f"{type(op).__name__}{show_site(self.site)} cannot take ({given}): {error}."
            ) from None
        node = Node(op, rule, inputs, self)
        if len(shapes) == 1 and type(dtypes) is not tuple:
            node.outputs = (Value(shapes[0], dtypes, node),)
        else:
            each = dtypes if type(dtypes) is tuple else [dtypes] * len(shapes)
            node.outputs = tuple([Value(x, dtype, node) for x, dtype in zip(shapes, each)])
        self.nodes.append(node)
        return node

    def has(self, *kinds: str) -> bool:
        """Whether some node is of one of these kinds."""
        return not set(kinds).isdisjoint(map(_KIND, self.nodes))

    def in_network(self, node: Node) -> bool:
        """Whether a node is of the network's forward pass, and not of the code that trains it."""
        return node.phase == "forward" and (node in self.differentiated or not self.differentiated)

    def leaf(
        self,
        kind: str,
        name: str,
        spec: Spec | Value | Variable,
        load: Callable[[], Array],
        variable: Variable | None = None,
    ) -> Value:
        value = Value(spec.shape, spec.dtype)
        try:
            check_shape(value.shape)
        except ValueError as error:
            raise ValueError(f"{name} has shape {value.shape}: {error}.") from None
        self.leaves.append(Leaf(kind, name, value, load, variable))
        return value

    def read(self, variable: Variable) -> Value:
        """A variable's latest version."""
        name = variable.name
        if name not in self.state:
            like = self.state_of(variable.follows) if variable.follows is not None else None
            value = self.leaf("state", name, variable, variable.load, variable)
            value.like = like
            self.state[name], self.versions[name] = self.leaves[-1], [value]
        elif self.state[name].variable is not variable:
            raise ValueError(
                f"Two parameters are named {name!r}. Name them apart, or hold their cells in "
                "attributes or a CellList, which prefix the names."
            )
        return self.versions[name][-1]

    def state_of(self, variable: Variable) -> Value:
        """A variable's value when the step begins."""
        self.read(variable)
        return self.state[variable.name].value

    def write(self, variable: Variable, value: Value) -> None:
        if value is (last := self.read(variable)):
            return
        if value.shape != last.shape or value.dtype != last.dtype:
            raise ValueError(
                f"Cannot write {value} to {variable.name!r}{show_site(self.site)}, which has shape "
                f"{variable.shape} and dtype {variable.dtype}."
            )
        self.versions[variable.name].append(value)
        self.writes += 1

    def finish(self) -> None:
        """Make the last versions results, and drop the nodes on which no result depends."""
        for name, versions in self.versions.items():
            if len(versions) > 1:
                self.results.append(Result("state", name, versions[-1], versions[0]))
        live = set()
        for result in self.results:
            live.add(result.value.node)
            if result.like:
                live.add(result.like.node)
        for node in reversed(self.nodes):
            if node in live:
                for value in node.inputs:
                    live.add(value.node)
                for value in node.outputs:
                    if value.like:
                        live.add(value.like.node)
                if node.adjoint:
                    live.add(node.adjoint.forward)
        self._traced, self.nodes = self.nodes, [node for node in self.nodes if node in live]
        if self.differentiated:
            # As in MindSpore, code around the differentiated network is not partitioned.
            for node in set(self.nodes) - self.differentiated:
                node.follows = True

    def free_promptly(self) -> None:
        """Promise that no node will be used once this graph is dropped.

        Nodes and their outputs refer to each other, so they would wait for the cycle collector.
        """
        self._unlinker = _Unlinker(self._traced)


@dataclass(eq=False, slots=True)
class _Unlinker:
    nodes: list[Node]

    def __del__(self) -> None:
        # Even an iterator would set off a collection, of all that is about to be freed.
        while self.nodes:
            node = self.nodes.pop()
            node.outputs, node.adjoint = (), None


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_NDIM:
        raise ValueError(f"a tensor has at most {MAX_NDIM} dimensions")
    for size in shape:
        if size < 1:
            raise ValueError(f"a tensor of shape {shape} would be empty")
