"""MindSpore 2's `parallel.nn`: cells for pipelines and for accumulating gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from simparallel.frontend import nn
from simparallel.operators.accumulate import MicroBatch
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor, apply

_NAMES = """
    GradAccumulation GradAccumulationCell MicroBatchInterleaved Pipeline PipelineCell
    PipelineGradReducer _MicroBatch _TrainGradAccuStepCell no_init_parameters
"""
__all__ = _NAMES.split()


class PipelineCell(nn.PipelineCell):
    """Runs a network on micro-batches. `stage_config` gives cells their stages, by path."""

    def __init__(
        self, network: nn.Cell, micro_size: int, stage_config: dict[str, int] | None = None
    ) -> None:
        super().__init__(network, micro_size)
        cells = dict(network.cells_and_names())
        for path, stage in (stage_config or {}).items():
            if not path or path not in cells:
                raise KeyError(f"stage_config names {path!r}. The cells are {[*cells][1:]}.")
            cells[path].pipeline_stage = stage


Pipeline, MicroBatchInterleaved = PipelineCell, nn.MicroBatchInterleaved
GradAccumulation = GradAccumulationCell = nn.GradAccumulationCell


class PipelineGradReducer(nn.Cell):
    """Divides the gradients by `scale_sense`. They are those of all micro-batches already."""

    def __init__(
        self, parameters: Iterable[Parameter], scale_sense: float = 1.0, opt_shard: Any = None
    ) -> None:
        super().__init__(auto_prefix=False)
        self.scale_sense = scale_sense

    def __call__(self, gradients: Sequence[Tensor]) -> Any:  # type: ignore[override]
        return tuple(x if self.scale_sense == 1 else x / self.scale_sense for x in gradients)


class _MicroBatch(nn.Cell):
    """Called with (index, *tensors), it gives that micro-batch of each."""

    def __init__(self, micro_size: int) -> None:
        super().__init__()
        self.micro_size = micro_size

    def construct(self, index: int, *inputs: Tensor) -> Any:
        return tuple([apply(MicroBatch(index, self.micro_size), x) for x in inputs])


class _TrainGradAccuStepCell(nn.TrainOneStepCell):
    """MindSpore's name for the same step with accumulated gradients."""


@contextmanager
def no_init_parameters() -> Iterator[None]:
    """Accepted without effect: an initializer's values are always drawn when they are needed."""
    yield
