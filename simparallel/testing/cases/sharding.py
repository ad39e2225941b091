"""Legal strategies for a network that the user wrote."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from simparallel import api
from simparallel.checking import Report
from simparallel.driver import Run
from simparallel.errors import StrategyError
from simparallel.graph import Graph, Node, Value
from simparallel.planner import Settings
from simparallel.planner import strategy as strategies
from simparallel.planner.partition import takes_strategy
from simparallel.planner.rulebook import Strategy
from simparallel.report import Plan
from simparallel.testing.cases import splits, training
from simparallel.testing.cases.draws import Source
from simparallel.testing.cases.verdicts import OF_CHECK, conclusive, report_of


@dataclass(frozen=True, eq=False, repr=False)
class Sharding:
    """One way to shard a given network: `strategies` by operator path, and the other `options`."""

    network: Callable[..., Any]
    inputs: tuple[Any, ...]
    strategies: Mapping[str, Strategy]
    options: Mapping[str, Any]

    def plan(self, **options: Any) -> Plan:
        """`sp.plan` under these strategies. Keywords add to the options, or replace them."""
        return api.plan(self.network, *self.inputs, **self._keywords(options, *OF_CHECK, "steps"))

    def simulate(self, **options: Any) -> Run:
        """`sp.simulate` under these strategies."""
        return api.simulate(self.network, *self.inputs, **self._keywords(options, *OF_CHECK))

    def check(self, **options: Any) -> Report:
        """`sp.check` under these strategies. Hypothesis rejects one that is inconclusive."""
        keywords = self._keywords(options)
        return conclusive(report_of(lambda: api.check(self.network, *self.inputs, **keywords)))

    def script(self) -> str:
        """The call that checks this sharding, in terms of the user's `net` and `inputs`."""
        plain = str | int | float | tuple | None
        keywords = [
            f"{key}={value!r}" if isinstance(value, plain) else f"{key}={key}"
            for key, value in self.options.items()
        ]
        entries = "".join(f"    {name!r}: {x},\n" for name, x in self.strategies.items())
        call = f"sp.check(net, *inputs, strategies=strategies, {', '.join(keywords)})"
        return f"strategies = {{\n{entries}}}\n{call}\n"

    def __repr__(self) -> str:
        return f"\n{self.script()}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _keywords(self, given: Mapping[str, Any], *without: str) -> dict[str, Any]:
        kept = {key: value for key, value in self.options.items() if key not in without}
        return {"strategies": dict(self.strategies), **kept, **given}


class Sharder:
    """Draws shardings of one network. What it learns of each set of options, it keeps."""

    def __init__(
        self, network: Any, inputs: tuple[Any, ...], given: Mapping[str, Any], keep: bool
    ) -> None:
        self.network, self.inputs, self.keep = network, inputs, keep
        self.given = {key: value for key, value in given.items() if value is not None}
        self._graphs: dict[str, tuple[Graph, Settings]] = {}

    def draw(self, draw: Source) -> Sharding:
        """Raises StrategyError if some operator has no legal strategy with the drawn options."""
        options = self._with_room(splits.options(draw, self.given, plain=True))
        graph, settings = self._traced(options)
        if "optimizer" in options:
            options = training.optimizer_sharding(draw, settings) | options
        names = {leaf.value: name for name, leaf in graph.state.items()}
        chosen: dict[str, Strategy] = {}
        layouts: dict[str, Any] = {}
        nodes = [
            (node, {i: names[v] for i, x in enumerate(node.inputs) if (v := _uncast(x)) in names})
            for node in sorted(graph.nodes, key=lambda node: not self._is_kept(node))
            if takes_strategy(node, settings)
        ]
        for place, (node, held) in enumerate(nodes, 1):
            if self._is_kept(node):
                strategy = strategies.given(node)
            else:
                later = []
                new = {*held.values()} - layouts.keys()
                if new and settings.rulebook.one_layout_per_parameter:
                    later = [x for x in nodes[place:] if not new.isdisjoint(x[1].values())]
                strategy = splits.legal(draw, node, settings, held, layouts, later)
                if strategy is None:
                    raise StrategyError(
                        f"{node} has no legal strategy on {settings.devices} ranks under "
                        f"rules={settings.rules!r}.",
                        operator=node.kind,
                        name=node.name,
                    )
                chosen[node.name] = strategy
            if strategy and strategies.is_legal(node, strategy, settings, settings.stage_devices):
                splits.settle(node, strategy, settings, held, layouts)
        return Sharding(self.network, self.inputs, chosen, options)

    def _with_room(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options, with a drawn device count replaced if the kept strategies do not fit it."""
        if "devices" in self.given or not (misfit := self._misfit(options)):
            return options
        for devices in sorted({*splits.DEVICES[options["rules"]], 24, 32, 64}):
            if not self._misfit(other := {**options, "devices": devices}):
                return other
        raise StrategyError(
            f"The strategy that {misfit} keeps fits none of the device counts that are drawn. "
            "Give devices=.",
            operator=misfit.kind,
            name=misfit.name,
        )

    def _misfit(self, options: Mapping[str, Any]) -> Node | None:
        graph, settings = self._traced(options)
        for node in filter(self._is_kept, graph.nodes):
            strategy = takes_strategy(node, settings) and strategies.given(node)
            if strategy and not strategies.is_legal(
                node, strategy, settings, settings.stage_devices
            ):
                return node
        return None

    def _is_kept(self, node: Node) -> bool:
        """An out_strategy fits only the strategy that it was written for."""
        return node.strategy is not None and (self.keep or node.out_strategy is not None)

    def _traced(self, options: Mapping[str, Any]) -> tuple[Graph, Settings]:
        drawn = repr([value for key, value in options.items() if key not in self.given])
        if drawn not in self._graphs:
            others = (*OF_CHECK, "steps", "optimizer", "input_grads")
            settings = {key: value for key, value in options.items() if key not in others}
            job = api._job(self.network, self.inputs, options.get("optimizer"), True, settings)
            self._graphs[drawn] = job.trace().graph, job.settings
        return self._graphs[drawn]


def _uncast(value: Value) -> Value:
    while value.node and value.node.kind == "Cast":
        value = value.node.inputs[0]
    return value
