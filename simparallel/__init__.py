"""Run sharded neural-network training on one machine, and check it against the unsharded run."""

import sys as _sys

from simparallel import engine
from simparallel.api import Simulation, check, plan, simulate
from simparallel.bus import Event
from simparallel.bus.faults import Injection, inject_fault
from simparallel.checking import Report
from simparallel.checkpoint import load, save
from simparallel.driver import Run
from simparallel.errors import (
    CollectiveError,
    Inconclusive,
    Mismatch,
    StrategyError,
    TooLarge,
    Unsupported,
)
from simparallel.foreign import (
    RuleComparison,
    ShardingRule,
    assert_independent,
    assert_shards,
    check_spmd,
    compare_rules,
    find_rules,
)
from simparallel.frontend import amp, callback, communication, context, dtype, nn, ops, parallel
from simparallel.frontend import initializer as initializers
from simparallel.frontend.custom import define_operator
from simparallel.frontend.dtype import bool_, float16, float32, float64, int32, int64
from simparallel.frontend.initializer import initializer, set_seed
from simparallel.frontend.model import Model
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh, Strided
from simparallel.planner.cluster import Cluster
from simparallel.planner.rulebook import Hazard
from simparallel.report import Explanation, Plan, explain
from simparallel.sharded.array import ShardedArray, shard
from simparallel.tracing.comm import Comm, spmd
from simparallel.tracing.parameter import Parameter, ParameterTuple
from simparallel.tracing.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "Cluster",
    "CollectiveError",
    "Comm",
    "Event",
    "Explanation",
    "Hazard",
    "Inconclusive",
    "Injection",
    "Layout",
    "Mesh",
    "Mismatch",
    "Model",
    "Parameter",
    "ParameterTuple",
    "Plan",
    "Report",
    "RuleComparison",
    "Run",
    "ShardedArray",
    "ShardingRule",
    "Simulation",
    "StrategyError",
    "Strided",
    "Tensor",
    "TooLarge",
    "Unsupported",
    "amp",
    "assert_independent",
    "assert_shards",
    "bool_",
    "callback",
    "check",
    "check_spmd",
    "communication",
    "compare_rules",
    "context",
    "define_operator",
    "dtype",
    "engine",
    "explain",
    "find_rules",
    "float16",
    "float32",
    "float64",
    "initializer",
    "initializers",
    "inject_fault",
    "int32",
    "int64",
    "load",
    "nn",
    "ops",
    "parallel",
    "plan",
    "save",
    "set_seed",
    "shard",
    "simulate",
    "spmd",
]

# So that `from simparallel.nn import Dense` works too.
for _name in (
    "amp",
    "callback",
    "communication",
    "context",
    "dtype",
    "initializers",
    "nn",
    "ops",
    "parallel",
):
    _sys.modules[f"{__name__}.{_name}"] = globals()[_name]
