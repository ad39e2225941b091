"""The releases of MindSpore that can be followed, as a table of their differences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Release:
    """Each default is MindSpore 1.7's, which programs that import simparallel itself follow."""

    name: str = "1.7"
    version: str = "1.7.0"
    rules: str = "mindspore"
    # The options of the context whose defaults differ.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # A cell is sharded without `set_auto_parallel`, and so is a gradient taken outside one.
    shards_every_graph: bool = False
    # A script that runs once gets the first rank's results, and not those of all ranks joined.
    results_per_rank: bool = False


OLD = Release()
BY_NAME = {release.name: release for release in (OLD,)}

# The release that this process follows.
current = OLD
