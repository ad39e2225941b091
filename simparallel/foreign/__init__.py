"""Checks of other people's code: their shards, per-rank programs and sharding rules."""

from simparallel.foreign.independence import assert_independent
from simparallel.foreign.programs import check_spmd
from simparallel.foreign.rules import RuleComparison, ShardingRule, compare_rules, find_rules
from simparallel.foreign.shards import assert_shards

__all__ = [
    "RuleComparison",
    "ShardingRule",
    "assert_independent",
    "assert_shards",
    "check_spmd",
    "compare_rules",
    "find_rules",
]
