"""Lets ranks that are threads share DTensor's choice of a strategy for each operator.

Every rank would make the same choice, and making it takes most of a case's time: side by side, a
campaign is over twice as fast this way. A hit is run again by processes that share nothing.
"""

from __future__ import annotations

import copy
import dataclasses
import threading
from typing import Any

from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema
from torch.distributed.tensor._sharding_prop import LocalLRUCache
from torch.distributed.tensor.placement_types import _MaskPartial
from torch.utils import _pytree as pytree


class SharedChoices:
    """Takes the place of DTensor's propagation in this process."""

    def __init__(self) -> None:
        propagator = DTensor._op_dispatcher.sharding_propagator
        self._choose = propagator.propagate_op_sharding_non_cached
        self._chosen: dict[str, Any] = {}
        self._lock, self._busy = threading.RLock(), False
        propagator.propagate_op_sharding_non_cached = self._propagate
        propagator.propagate_op_sharding = LocalLRUCache(self._propagate)

    def clear(self) -> None:
        self._chosen.clear()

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


def _on_mesh(chosen: Any, mesh: Any) -> Any:
    def moved(item: Any) -> Any:
        if isinstance(item, DTensorSpec):
            item = copy.copy(item)
            item.mesh = mesh
        elif type(item) in (list, tuple):
            item = type(item)([moved(part) for part in item])
        return item

    if schema := chosen.redistribute_schema:
        keywords = {key: moved(item) for key, item in schema.kwargs_schema.items()}
        schema = OpSchema(schema.op, moved(schema.args_schema), keywords, schema.schema_info)
    outputs = moved(chosen.output_spec)
    return dataclasses.replace(chosen, output_spec=outputs, redistribute_schema=schema)
