"""What is drawn for a case before its operators: options, precision, scale and kind of data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from simparallel.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, checked, is_float, limits
from simparallel.operators.base import Domain
from simparallel.planner import Settings
from simparallel.planner.rulebook import BY_NAME
from simparallel.planner.settings import SEARCH_MODES
from simparallel.testing.cases import scales, splits, training
from simparallel.testing.cases.draws import Source
from simparallel.testing.cases.training import Training

# The kinds of data, each as often as it is to be drawn.
DATA: tuple[str, ...] = ("plain",) * 14 + ("tied",) * 2 + ("not finite",) * 2 + ("masked",)
DATA += ("magnitude",) * 3 + ("integers",) * 2
# Of one sign, saturating, far from 0 beside their spread, and then ever larger and smaller.
_MAGNITUDES = (
    Domain(-9.0, -1.0),
    Domain(-40.0, 40.0),
    Domain(1000.0, 1004.0),
    Domain(-1e3, 1e3),
    Domain(-1e-4, 1e-4),
    Domain(-1e6, 1e6),
    Domain(-1e-12, 1e-12),
    Domain(-1e30, 1e30),
    Domain(-1e-30, 1e-30),
)
# The operators of a network with unusual data. After more, NaN is everywhere.
_UNUSUAL_OPERATORS = 3


@dataclass(frozen=True)
class Setting:
    """`data` is one of `DATA`. Unless it is `varied`, every strategy is given, as counts."""

    options: Mapping[str, Any]
    settings: Settings
    seed: int
    dtype: DType
    scale: scales.Scale = scales.SMALL
    data: str = "plain"
    magnitude: Domain | None = None
    training: Training = dataclasses.field(default_factory=Training)
    varied: bool = False

    @property
    def computed(self) -> DType:
        """The dtype in which the case is checked."""
        return self.dtype if self.options.get("precision") == "native" else FLOAT64

    def operators(self, most: int) -> int:
        """How many operators a network may have."""
        if self.data != "plain" or self.settings.devices > 64:
            most = min(most, _UNUSUAL_OPERATORS)
        return int(min(most, self.scale.operators))

    def tame(self) -> Setting:
        """With plain data in small tensors, for kernels that were promised no other."""
        return dataclasses.replace(self, scale=scales.SMALL, data="plain", magnitude=None)


def plain(draw: Source, given: Mapping[str, Any], dtype: Any = FLOAT32) -> Setting:
    """Drawn options, and nothing unusual."""
    dtype = checked(dtype)
    if not is_float(dtype):
        raise TypeError(f"dtype must be a float type, not {dtype}.")
    options = splits.options(draw, given)
    if options.get("mode") == "auto_parallel":
        rulebook = BY_NAME[options["rules"]]
        modes = [x for x in SEARCH_MODES if rulebook.can_search(x, options["devices"])]
        options.setdefault("search_mode", draw.choice(modes))
        if draw.one_in(3):
            options.setdefault("fully_use_devices", not rulebook.fully_use_devices)
        if rulebook.search_needs_even_batch:
            options.setdefault("dataset_strategy", "as_used")
    return Setting(options, splits.settings_of(options), draw.below(1000), dtype)


def varied(
    draw: Source,
    given: Mapping[str, Any],
    dtype: Any,
    max_elements: int,
    kinds_of_data: tuple[str, ...] = DATA,
) -> Setting:
    """Without a `dtype`, some cases are checked in float32 or float16, and some cast to it."""
    half = False
    if dtype is None:
        dtype = FLOAT32
        if "precision" not in given and draw.one_in(6):
            given, dtype = (
                {**given, "precision": "native"},
                draw.choice((FLOAT32,) * 3 + (FLOAT16,)),
            )
        half = draw.one_in(2 if dtype == FLOAT16 else 14)
    setting = plain(draw, given, FLOAT16 if half else dtype)
    options = dict(setting.options)
    trained = training.optimizing(draw, setting.computed) if draw.one_in(4) else Training()
    if trained.optimizer:
        options = training.optimizer_sharding(draw, setting.settings) | options
    if half and draw.one_in(2):
        options.setdefault("gradient_fp32_sync", False)
    # They matter most where each one's gradient could be scattered.
    rarity = 3 if options.get("enable_parallel_optimizer") else 12
    micro_batches = draw.choice((2, 2, 3)) if draw.one_in(rarity) else 1
    data, magnitude = draw.choice(kinds_of_data), None
    if data == "magnitude":
        # The dtype holds the values, and a product of four is far from overflow and underflow.
        most = min(limits(setting.dtype)[2], limits(setting.computed)[2] ** 0.2)
        fitting = [x for x in _MAGNITUDES if 1 / most < abs(x.low) < most]
        magnitude = draw.choice(fitting or _MAGNITUDES[:1])
    return dataclasses.replace(
        setting,
        options=options,
        settings=splits.settings_of(options),
        scale=scales.scale(draw, max_elements),
        data=data,
        magnitude=magnitude,
        training=dataclasses.replace(trained, micro_batches=micro_batches, half=half),
        varied=True,
    )
