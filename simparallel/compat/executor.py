"""`mindspore.common.api`'s graph executor."""

from __future__ import annotations

from typing import Any

from simparallel.errors import Unsupported, missing_name
from simparallel.frontend.launch import compile_cell, kept_plan
from simparallel.report import Plan


def shard_strategies(plan: Plan | None) -> dict[str, list[list[int]]]:
    """Each operator's strategy as lists, under a name such as "Default/fc1/MatMul-op0".

    `_VirtualDataset` stands for the inputs, and a `_VirtualOutput` for each output that has
    dimensions, if the graph does not train.
    """
    if plan is None:
        raise ValueError("This cell has not been compiled.")
    partition, graph = plan.partition, plan.partition.graph
    if not partition.settings.partitions:
        return {}
    inputs = [partition.home(leaf.value).splits for leaf in graph.leaves if leaf.kind == "input"]
    entries: list[tuple[list[str], Any]] = [
        ([*node.name.split(".")[:-1], node.kind], strategy)
        for node, strategy in partition.chosen.items()
    ]
    entries.append((["_VirtualDataset"], inputs))
    for result in graph.results:
        if result.role == "output" and result.value.ndim and not graph.losses:
            entries.append((["_VirtualOutput"], [partition.result_layout(result).splits]))
    return {
        f"Default/{'/'.join(path)}-op{number}": [list(counts) for counts in strategy]
        for number, (path, strategy) in enumerate(entries)
    }


class _Unreadable:
    """Stands for what MindSpore's compiler has made. It can be held, but not looked into."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, _: Any) -> Any:
        raise Unsupported(f"{self._name} is not supported: there is no MindSpore graph to read.")

    __getitem__ = __contains__ = __getattr__


class _Compiler:
    def get_parallel_graph_info(self, phase: str) -> _Unreadable:
        return _Unreadable("get_parallel_graph_info")

    def get_strategy(self, phase: str) -> _Unreadable:
        return _Unreadable("get_strategy")

    def __getattr__(self, name: str) -> Any:
        raise missing_name("_graph_executor", name)


class Executor:
    """MindSpore's graph executor, as far as its tests use it."""

    _graph_executor = _Compiler()

    def compile(
        self,
        obj: Any,
        *args: Any,
        phase: str = "predict",
        do_convert: bool = True,
        auto_parallel_mode: bool = False,
    ) -> tuple[str, bool]:
        """Trace and plan a cell on global tensors, or in data_parallel on one rank's."""
        compile_cell(obj, args)
        return phase, True

    def _get_shard_strategy(self, obj: Any) -> dict[str, list[list[int]]]:
        return shard_strategies(kept_plan(obj))

    def __getattr__(self, name: str) -> Any:
        raise missing_name("_cell_graph_executor", name)


_cell_graph_executor = _executor = Executor()
_CellGraphExecutor = Executor
