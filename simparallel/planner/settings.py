"""Everything beside the graph that decides a plan, and the bus on which it runs."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from simparallel.arguments import at_least, one_of
from simparallel.layout import SPLITS, Layout, Policy
from simparallel.planner.cluster import Cluster, as_bytes, require_amount
from simparallel.planner.rulebook import BY_NAME, Rulebook
from simparallel.planner.strategy_file import named

MODES = ("stand_alone", "data_parallel", "semi_auto_parallel", "auto_parallel")
RULEBOOKS = tuple(BY_NAME)
BUSES = ("simulated", "mpi")
DATASETS = ("data_parallel", "full_batch", "as_used")
SEARCH_MODES = ("dynamic_programming", "recursive_programming", "sharding_propagation")
DEFAULT_CLUSTER = Cluster()
MAX_DEVICES = 1 << 16


@dataclass(frozen=True)
class Settings:
    """Each field is also a keyword of the public calls, and is described in docs/api.md."""

    devices: int = 1
    mode: str = "semi_auto_parallel"
    rules: str = "mindspore"
    split: str = ""
    enable_alltoall: bool = False
    dataset_strategy: Any = "data_parallel"
    gradients_mean: bool = False
    loss_repeated_mean: bool = True
    pipeline_stages: int = 1
    enable_parallel_optimizer: bool = False
    optimizer_weight_shard_size: int = -1
    parallel_optimizer_threshold: int = 64
    gradient_accumulation_shard: bool = True
    gradient_fp32_sync: bool = True
    fully_use_devices: bool | None = None
    search_mode: str = "dynamic_programming"
    cluster: Cluster = DEFAULT_CLUSTER
    memory_limit: Any = None
    time_limit: float | None = 60.0
    strategies: Any = ()
    bus: str = "simulated"
    pipeline_interleave: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.devices, bool) or not hasattr(self.devices, "__index__"):
            raise TypeError(f"devices must be an int, not {self.devices!r}.")
        if not 1 <= self.devices <= MAX_DEVICES:
            raise ValueError(f"devices must be from 1 to {MAX_DEVICES}, not {self.devices}.")
        one_of("mode", self.mode, MODES)
        one_of("bus", self.bus, BUSES)
        one_of("rules", self.rules, RULEBOOKS)
        split = self.split or ("even" if self.rulebook.even_shards else "balanced")
        one_of("split", split, SPLITS)
        if self.rulebook.even_shards and split != "even":
            raise ValueError(f"split={split!r} needs rules='any': MindSpore's shards are even.")
        if isinstance(self.dataset_strategy, str):
            one_of("dataset_strategy", self.dataset_strategy, DATASETS)
        else:
            _require_arrivals(self.dataset_strategy)
        self._check_search()
        for flag in (
            "enable_alltoall",
            "gradients_mean",
            "loss_repeated_mean",
            "fully_use_devices",
            "enable_parallel_optimizer",
            "gradient_accumulation_shard",
            "gradient_fp32_sync",
            "pipeline_interleave",
        ):
            if not isinstance(getattr(self, flag), bool):
                raise TypeError(f"{flag} must be True or False, not {getattr(self, flag)!r}.")
        at_least("pipeline_stages", self.pipeline_stages, 1)
        at_least("parallel_optimizer_threshold", self.parallel_optimizer_threshold, 0)
        if self.optimizer_weight_shard_size != -1:
            at_least("optimizer_weight_shard_size", self.optimizer_weight_shard_size, 1)
        asked = operator.index(self.devices)
        devices = 1 if self.mode == "stand_alone" else asked
        vars(self).update(split=split, devices=devices, _asked=asked)

    @property
    def devices_asked(self) -> int:
        """`devices` as it was given, of which stand_alone mode uses one."""
        asked: int = vars(self)["_asked"]
        return asked

    def _check_search(self) -> None:
        one_of("search_mode", self.search_mode, SEARCH_MODES)
        if not isinstance(self.cluster, Cluster):
            raise TypeError(f"cluster must be a Cluster, not {self.cluster!r}.")
        if self.time_limit not in (None, Settings.time_limit):
            require_amount("time_limit", self.time_limit)
        if self.fully_use_devices is None:
            vars(self).update(fully_use_devices=self.rulebook.fully_use_devices)
        if self.memory_limit is not None:
            vars(self).update(memory_limit=as_bytes("memory_limit", self.memory_limit))
        if self.strategies != ():
            found = () if self.strategies is None else named(self.strategies)
            vars(self).update(strategies=found)

    @property
    def rulebook(self) -> Rulebook:
        """Not kept in the instance, which must pickle."""
        return BY_NAME[self.rules]

    @cached_property
    def reads_out_strategies(self) -> bool:
        return not (self.mode == "auto_parallel" and self.rulebook.search_ignores_out_strategy)

    @cached_property
    def partitions(self) -> bool:
        """Whether operators have strategies in this mode."""
        return self.mode in ("semi_auto_parallel", "auto_parallel")

    @cached_property
    def stage_devices(self) -> int:
        """The ranks of one pipeline stage, which an operator's strategy divides."""
        return max(self.devices // self.pipeline_stages, 1)

    @cached_property
    def policy(self) -> Policy:
        if not self.rulebook.redistributes_by_gathering:
            return "least"
        return "alltoall" if self.enable_alltoall else "gather"


def is_strategy(strategy: Any) -> bool:
    if not isinstance(strategy, tuple):
        return False
    for entry in strategy:
        if not isinstance(entry, tuple):
            return False
        for count in entry:
            if type(count) is not int:
                return False
    return True


def _require_arrivals(strategy: Any) -> None:
    """A dataset_strategy has a tuple of counts for each input, or a layout for each."""
    if not (isinstance(strategy, tuple) and all(isinstance(x, Layout) for x in strategy)):
        return require_strategy(strategy, "dataset_strategy")
    for layout in strategy:
        if layout != Layout(range(len(layout.ranks)), layout.dims):
            raise ValueError(
                f"dataset_strategy takes plain even splits over ranks in order, not {layout!r}."
            )


def require_strategy(strategy: Any, name: str) -> None:
    if not is_strategy(strategy):
        raise TypeError(
            f"{name} must be a tuple with one tuple of ints per tensor, such as ((2, 1), (1, 4)), "
            f"not {strategy!r}."
        )
