"""Lets ranks that are threads share DTensor's choice of a strategy for each operator.

Every rank would make the same choice, and making it takes most of a case's time: side by side,
cases take half as long this way. A hit is run again by processes that share nothing.
"""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema
from torch.distributed.tensor._sharding_prop import LocalLRUCache
from torch.distributed.tensor.placement_types import _MaskPartial
from torch.utils import _pytree as pytree

_MOST_INFERRED = 50_000
# DTensor tries each combination of placements on a composite operator, and on those within it.
# That can take minutes, so a case may have this many in all.
_MOST_COMBINATIONS = 1000


class SharedChoices:
    """Takes the place of DTensor's propagation in this process."""

    def __init__(self) -> None:
        propagator = DTensor._op_dispatcher.sharding_propagator
        self._choose = propagator.propagate_op_sharding_non_cached
        self._infer = propagator._propagate_tensor_meta_non_cached
        self._chosen: dict[str, Any] = {}
        self._inferred: dict[str, Any] = {}
        self._lock, self._busy = threading.RLock(), False
        propagator.propagate_op_sharding_non_cached = self._propagate
        propagator.propagate_op_sharding = LocalLRUCache(self._propagate)
        propagator._propagate_tensor_meta_non_cached = self._result_shapes
        self._combine = propagator.decomp_strategy._get_candidate_placements
        propagator.decomp_strategy._get_candidate_placements = self._combinations
        self._combined = 0

    @property
    def gave_up(self) -> bool:
        """Whether there have been too many combinations since `clear`."""
        return self._combined > _MOST_COMBINATIONS

    def clear(self) -> None:
        self._combined = 0
        self._chosen.clear()
        if len(self._inferred) > _MOST_INFERRED:
            self._inferred.clear()

    def _combinations(self, schema: Any) -> Any:
        found = self._combine(schema)
        self._combined += len(found)
        if self.gave_up:
            raise NotImplementedError
        return found

    def _result_shapes(self, schema: Any) -> Any:
        """They do not depend on the placements, of which a choice tries many. It saves 12%."""
        arguments = schema.args_schema, list(schema.kwargs_schema.items())
        key = f"{schema.op} {_replaced(arguments, lambda spec: spec.tensor_meta)}"
        if key not in self._inferred:
            self._inferred[key] = self._infer(schema)
        return self._inferred[key]

    def _propagate(self, schema: Any) -> Any:
        with self._lock:
            given = _specs((schema.args_schema, schema.kwargs_schema))
            # A choice for a composite operator asks for those of its parts, on a mesh of its own.
            if self._busy or not given:
                return self._choose(schema)
            key = f"{schema} {[(x.tensor_meta, x.use_strided_shard_as_shard_order) for x in given]}"
            if key not in self._chosen:
                self._chosen[key] = self._first(schema)
            elif _is_per_rank(self._chosen[key], given):
                return self._choose(schema)
            if isinstance(chosen := self._chosen[key], Exception):
                raise chosen
            return _on_mesh(chosen, given[0].mesh)

    def _first(self, schema: Any) -> Any:
        self._busy = True
        try:
            return self._choose(schema)
        except Exception as error:
            return error
        finally:
            self._busy = False


def _specs(tree: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, DTensorSpec)]


def _is_per_rank(chosen: Any, given: list[Any]) -> bool:
    """Whether a choice holds a rank's own shape or mask."""
    if isinstance(chosen, Exception):
        return False
    specs = [*given, *_specs(chosen.output_spec)]
    masked = any(isinstance(p, _MaskPartial) for spec in specs for p in spec.placements)
    return masked or chosen.use_val_from_redistribute_schema


def _replaced(item: Any, change: Callable[[Any], Any]) -> Any:
    """With every spec changed, also in lists and tuples."""
    if isinstance(item, DTensorSpec):
        return change(item)
    if type(item) in (list, tuple):
        return type(item)([_replaced(part, change) for part in item])
    return item


def _on_mesh(chosen: Any, mesh: Any) -> Any:
    def moved(spec: Any) -> Any:
        spec = copy.copy(spec)
        spec.mesh = mesh
        return spec

    if schema := chosen.redistribute_schema:
        keywords = {key: _replaced(item, moved) for key, item in schema.kwargs_schema.items()}
        arguments = _replaced(schema.args_schema, moved)
        schema = OpSchema(schema.op, arguments, keywords, schema.schema_info)
    outputs = _replaced(chosen.output_spec, moved)
    return dataclasses.replace(chosen, output_spec=outputs, redistribute_schema=schema)
