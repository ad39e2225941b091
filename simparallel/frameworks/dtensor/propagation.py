"""Lets ranks that are threads, and later cases, share DTensor's choice of an operator's strategy.

Each would make the same choice, and making it takes most of a case's time: side by side, cases take
half as long this way. A hit is run again by processes that share nothing.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor, _op_schema, _redistribute, _sharding_prop
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema
from torch.distributed.tensor.placement_types import _MaskPartial
from torch.utils._mode_utils import no_dispatch

_MOST_KEPT = 20_000
# DTensor tries each combination of placements on a composite operator, and on those within it.
# That can take minutes, so one choice may try this many.
_MOST_COMBINATIONS = 1000


class SearchTooLong(BaseException):
    """It is no Exception, because DTensor's search would catch that and go on."""


class SharedChoices:
    """Takes the place of DTensor's propagation in this process. Ranks must call it in turn."""

    def __init__(self) -> None:
        propagator = DTensor._op_dispatcher.sharding_propagator
        self.choose_anew = propagator.propagate_op_sharding_non_cached
        self._infer = propagator._propagate_tensor_meta_non_cached
        self._combine = propagator.decomp_strategy._get_candidate_placements
        self._chosen: dict[Hashable, Any] = {}
        self._inferred: dict[Hashable, Any] = {}
        self._searching, self._combined = False, 0
        propagator.propagate_op_sharding_non_cached = self.choose
        propagator.propagate_op_sharding = _sharding_prop.LocalLRUCache(self.choose)
        propagator._propagate_tensor_meta_non_cached = self._result_shapes
        propagator.decomp_strategy._get_candidate_placements = self._combinations
        # DTensor makes a mode for each inference of shapes. Side by side, one for all saves 8%.
        _sharding_prop.FakeTensorMode = _fake_mode
        _op_schema._rebuild_tensor_from_dtensor_meta = _fake
        # A search makes thousands of specs, and this saves 6% more.
        DTensorSpec.__setattr__ = _set_unchecked
        default_order = functools.cache(DTensorSpec.compute_default_shard_order)
        DTensorSpec.compute_default_shard_order = staticmethod(default_order)

    def trim(self) -> None:
        """Bound the memory of a long campaign. Torch's own caches have no limit either."""
        if len(self._chosen) + len(self._inferred) > _MOST_KEPT:
            self._chosen.clear()
            self._inferred.clear()
            _redistribute._gen_transform_infos.cache_clear()
            _redistribute.clear_redistribute_planner_cache()

    def choose(self, schema: Any) -> Any:
        # A choice for a composite operator asks for those of its parts, on a mesh of its own.
        if self._searching:
            return self.choose_anew(schema)
        given = _specs([schema.args_schema, list(schema.kwargs_schema.values())])
        if not given or _masked(given):
            return self._search(schema)
        key = _key(schema, _laid_out)
        if key not in self._chosen:
            chosen = self._search(schema)
            # A rank's own shape or mask is of no use to others.
            if chosen.use_val_from_redistribute_schema or _masked(_specs(chosen.output_spec)):
                return chosen
            self._chosen[key] = chosen
        return _on_mesh(self._chosen[key], given[0].mesh)

    def _search(self, schema: Any) -> Any:
        self._searching, self._combined = True, 0
        try:
            return self.choose_anew(schema)
        finally:
            self._searching = False

    def _combinations(self, schema: Any) -> Any:
        found = self._combine(schema)
        self._combined += len(found)
        if self._combined > _MOST_COMBINATIONS:
            raise SearchTooLong
        return found

    def _result_shapes(self, schema: Any) -> Any:
        """They do not depend on the placements, of which a choice tries many. It saves 12%."""
        key = _key(schema, lambda spec: spec.tensor_meta)
        if key not in self._inferred:
            self._inferred[key] = self._infer(schema)
        return self._inferred[key]


@functools.cache
def _fake_mode() -> Any:
    mode = FakeTensorMode()
    mode.cache_enabled = False  # behind our own cache, it costs more than it saves
    return mode


def _fake(spec: Any) -> Any:
    """The tensor that DTensor would have the mode make. Side by side, this saves 6%."""
    shape, stride, dtype = spec.tensor_meta
    with no_dispatch():
        empty = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    return FakeTensor(_fake_mode(), empty, torch.device(spec.mesh.device_type))


def _set_unchecked(spec: Any, name: str, value: Any) -> None:
    """As a spec sets a field, without its assertions."""
    spec.__dict__["_hash"] = None
    spec.__dict__[name] = value


def _key(schema: Any, of_spec: Callable[[Any], Hashable]) -> Hashable:
    """Unlike DTensor's own key it holds every argument, with its type."""

    def frozen(item: Any) -> Any:
        if isinstance(item, DTensorSpec):
            return of_spec(item)
        if isinstance(item, list | tuple):
            return type(item), *map(frozen, item)
        return type(item), item

    return schema.op, frozen(schema.args_schema), frozen(list(schema.kwargs_schema.items()))


def _laid_out(spec: Any) -> Hashable:
    order = spec.shard_order, spec.use_strided_shard_as_shard_order
    return spec.mesh.shape, repr(spec.placements), order, spec.tensor_meta


def _specs(item: Any) -> list[Any]:
    if isinstance(item, list | tuple):
        return [spec for part in item for spec in _specs(part)]
    return [item] if isinstance(item, DTensorSpec) else []


def _masked(specs: list[Any]) -> bool:
    return any(isinstance(p, _MaskPartial) for spec in specs for p in spec.placements)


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
