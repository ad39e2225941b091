"""Metrics for `Model.eval`. Each is cleared, updated with every batch, and then evaluated."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from simparallel.arguments import one_of
from simparallel.errors import Unsupported
from simparallel.frontend.lacking import marked
from simparallel.host.types import Array


@marked
class Metric:
    """The base of metrics. A subclass defines `clear`, `update` and `eval`."""

    def clear(self) -> None:
        """Forget the batches so far."""
        raise TypeError(f"{type(self).__name__} must define clear.")

    def update(self, *inputs: Any) -> None:
        """Take in one batch."""
        raise TypeError(f"{type(self).__name__} must define update.")

    def eval(self) -> Any:
        """The value over the batches so far."""
        raise TypeError(f"{type(self).__name__} must define eval.")

    def _convert_data(self, data: Any) -> Array:
        return np.asarray(data)


class _Average(Metric):
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._total, self._count = 0.0, 0

    def _add(self, total: Any, count: int) -> None:
        self._total += float(total)
        self._count += count

    def eval(self) -> float:
        if not self._count:
            raise RuntimeError(f"{type(self).__name__} has seen no batch; call update first.")
        return self._total / self._count


class Loss(_Average):
    """The mean of the batches' mean losses."""

    def update(self, loss: Any) -> None:  # type: ignore[override]
        self._add(np.asarray(loss, np.float64).mean(), 1)


class Accuracy(_Average):
    """The share of rows whose highest score is at their label, a class number or a one-hot row."""

    def __init__(self, eval_type: str = "classification") -> None:
        one_of("eval_type", eval_type, ("classification", "multilabel"))
        if eval_type == "multilabel":
            raise Unsupported("Accuracy's eval_type 'multilabel' is not supported.")
        super().__init__()

    def update(self, scores: Any, labels: Any) -> None:  # type: ignore[override]
        scores, labels = np.asarray(scores), np.asarray(labels)
        picked = scores.argmax(1)
        if labels.shape == scores.shape:
            highest = (labels == labels.max(1, keepdims=True)).sum(1)
            if labels.shape[1] < 2 or (highest != 1).any():
                raise ValueError(
                    f"Labels of the scores' shape {scores.shape} must each pick one of several "
                    "classes, as one-hot rows do."
                )
            labels = labels.argmax(1)
        if labels.shape != picked.shape:
            raise ValueError(f"Labels {labels.shape} do not fit scores {scores.shape}.")
        self._add((picked == labels).sum(), picked.size)


class MAE(_Average):
    """The absolute errors, summed within each sample and averaged over the samples."""

    _power = 1

    def update(self, predictions: Any, labels: Any) -> None:  # type: ignore[override]
        found = np.asarray(predictions, np.float64)
        errors = np.abs(found - np.asarray(labels).reshape(found.shape))
        self._add((errors**self._power).sum(), len(found))


class MSE(MAE):
    """The squared errors, summed within each sample and averaged over the samples."""

    _power = 2


_BY_NAME = {"acc": Accuracy, "accuracy": Accuracy, "loss": Loss, "mae": MAE, "mse": MSE}


def get_metrics(metrics: Any) -> dict[str, Metric]:
    """Metrics by name, from a set of names such as "accuracy" or from a dict of Metrics."""
    if isinstance(metrics, Mapping):
        for name, metric in metrics.items():
            if not isinstance(metric, Metric):
                raise TypeError(f"The metric {name!r} must be a Metric, not {metric!r}.")
        return dict(metrics)
    if not isinstance(metrics, set | None):
        raise TypeError(f"metrics must be a set of names or a dict of Metrics, not {metrics!r}.")
    for name in (metrics or set()) - _BY_NAME.keys():
        raise Unsupported(f"The metric {name!r} is not one of {', '.join(_BY_NAME)}.")
    return {name: _BY_NAME[name]() for name in sorted(metrics or ())}
