"""Model: MindSpore's training loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from simparallel.errors import Unsupported
from simparallel.frontend import launch
from simparallel.frontend.cell import Cell
from simparallel.frontend.driver import Driver
from simparallel.frontend.nn import TrainOneStepCell, WithLossCell
from simparallel.frontend.nn.layers import require_positive


class Model:
    """Trains a network on a dataset. With an optimizer but no `loss_fn`, the output is the loss."""

    def __init__(
        self, network: Cell, loss_fn: Any = None, optimizer: Any = None, **options: Any
    ) -> None:
        for name, value in options.items():
            if value is not None and (name, value) != ("amp_level", "O0"):
                raise Unsupported(f"Model's option {name} is not supported.")
        self._loss_fn = loss_fn
        step = network if loss_fn is None else WithLossCell(network, loss_fn)
        self.train_network = step if optimizer is None else TrainOneStepCell(step, optimizer)

    @property
    def _train_network(self) -> Cell:
        return self.train_network

    def train(
        self,
        epoch: int,
        train_dataset: Any,
        callbacks: Any = None,
        dataset_sink_mode: bool = True,
        sink_size: int = -1,
    ) -> None:
        """Train for `epoch` passes. Each item is one rank's batch, and all ranks get the same.

        If a step fails or is interrupted, the parameters are those of the step before it.
        """
        require_positive(epoch=epoch)
        if callbacks or sink_size != -1:
            raise Unsupported("Model.train's callbacks and sink_size are not supported.")
        network = self.train_network.set_train().set_auto_parallel()
        driver = None
        try:
            for batch in self._batches(train_dataset, epoch):
                job = launch.job_for(network, batch, local=True)
                if driver is None and not launch.announce(job):
                    launch.plan_only(job)
                    return
                driver = driver or Driver(job)
                network._plan = driver.step(job.inputs).plan
        finally:
            if driver:
                driver.write_back()

    def _batches(self, dataset: Any, epochs: int) -> Iterator[tuple[Any, ...]]:
        if not hasattr(dataset, "create_tuple_iterator"):
            raise TypeError(
                "The dataset needs create_tuple_iterator and get_dataset_size; "
                f"a {type(dataset).__name__} has not."
            )
        if dataset.get_dataset_size() == 0:
            raise ValueError("The dataset is empty.")
        iterator = dataset.create_tuple_iterator(num_epochs=epochs, do_copy=True)
        for number in range(1, epochs + 1):
            count = 0
            for item in iterator:
                batch = tuple(item) if isinstance(item, tuple | list) else (item,)
                if self._loss_fn is not None and len(batch) != 2:
                    raise ValueError(
                        f"With a loss_fn each item must be (data, label), not {len(batch)} tensors."
                    )
                count += 1
                yield batch
            if not count:
                raise ValueError(f"The dataset gave no batch in epoch {number}.")
            if hasattr(dataset, "reset"):
                dataset.reset()
