"""Model: MindSpore's loops for training, evaluation and prediction."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from simparallel.arguments import at_least, one_of
from simparallel.errors import Unsupported
from simparallel.frontend import context, launch, nn
from simparallel.frontend.amp import build_train_network
from simparallel.frontend.callback import Callback, RunContext
from simparallel.frontend.calling import Caller
from simparallel.frontend.cell import Cell
from simparallel.frontend.lacking import marked
from simparallel.frontend.nn.metrics import Loss, get_metrics
from simparallel.report import Plan
from simparallel.tracing import release
from simparallel.tracing.comm import apart
from simparallel.tracing.job import Job, as_input

Batch = tuple[Any, ...]


@marked
class Model:
    """Trains and evaluates a network. With an optimizer but no `loss_fn`, the output is the loss.

    Each item of a dataset is one rank's batch. `amp_level` and the `options`
    (`loss_scale_manager`, `keep_batchnorm_fp32`) are `build_train_network`'s.
    """

    def __init__(
        self,
        network: Cell,
        loss_fn: Any = None,
        optimizer: Any = None,
        metrics: Any = None,
        eval_network: Cell | None = None,
        eval_indexes: list[int] | None = None,
        amp_level: str = "O0",
        boost_level: str = "O0",
        **options: Any,
    ) -> None:
        one_of("amp_level", amp_level, ("O0", "O2", "O3", "auto"))
        if boost_level != "O0":
            raise Unsupported(f"boost_level={boost_level!r} is not supported.")
        for name in options.keys() - {"loss_scale_manager", "keep_batchnorm_fp32"}:
            raise ValueError(f"Model has no option {name!r}.")
        self._loss_fn, self._optimizer, self._metrics = loss_fn, optimizer, get_metrics(metrics)
        self.predict_network = self._predict_network = self._network = network
        step: Cell
        if optimizer is not None:
            step = build_train_network(network, optimizer, loss_fn, level=amp_level, **options)
        elif options.get("loss_scale_manager") is not None:
            raise ValueError("A loss_scale_manager needs an optimizer.")
        else:
            step = network if loss_fn is None else nn.WithLossCell(network, loss_fn)
        self.train_network = step
        if eval_indexes is not None and len(eval_indexes) != 3:
            raise ValueError("eval_indexes must be the positions of loss, prediction and label.")
        if self._metrics and eval_network is None:
            if loss_fn is None:
                raise ValueError("Metrics need a loss_fn or an eval_network.")
            eval_network = nn.WithEvalCell(network, loss_fn, amp_level != "O0")
            eval_indexes = [0, 1, 2]
        self.eval_network = self._eval_network = eval_network
        self._eval_indexes = eval_indexes
        if context._settings().partitions:
            for cell in (step, step if eval_network is None else eval_network, network):
                cell.set_auto_parallel()

    @property
    def _train_network(self) -> Any:
        plan = launch.kept_plan(self.train_network)
        if plan is None or plan.partition.settings.pipeline_stages == 1:
            return self.train_network
        return _StageView(self.train_network, plan)

    def train(
        self,
        epoch: int,
        train_dataset: Any,
        callbacks: Any = None,
        dataset_sink_mode: bool = True,
        sink_size: int = -1,
    ) -> None:
        """Train for `epoch` passes, or when sinking with a `sink_size`, for so many steps each.

        If a step fails or is interrupted, the parameters are those of the step before it.
        """
        at_least("epoch", epoch, 1)
        if sink_size != -1:
            at_least("sink_size", sink_size, 1)
        steps = sink_size if dataset_sink_mode and sink_size != -1 else None
        self._declare_inputs()
        loop = _Loop(self, "train", self.train_network.set_train(), train_dataset, callbacks)
        loop.run(epoch, steps, pairs=self._loss_fn is not None)

    def _declare_inputs(self) -> None:
        """The step has the network's declared inputs, and the label that the loss declares."""
        declared = self._network.get_inputs()
        if declared and self.train_network is not self._network:
            of_loss = self._loss_fn.get_inputs() if isinstance(self._loss_fn, Cell) else None
            labels = () if self._loss_fn is None else (of_loss or [None])[-1:]
            self.train_network.set_inputs(*declared, *labels)

    def eval(
        self, valid_dataset: Any, callbacks: Any = None, dataset_sink_mode: bool = True
    ) -> dict[str, Any]:
        """Each metric's value over one pass. Metrics see the outputs of all ranks, joined."""
        if not self._metrics or self.eval_network is None:
            raise ValueError("Model.eval needs metrics; pass them to Model.")
        for metric in self._metrics.values():
            metric.clear()
        loop = _Loop(self, "eval", self.eval_network.set_train(False), valid_dataset, callbacks)
        found: dict[str, Any] = {}

        def finish() -> None:
            found.update({name: metric.eval() for name, metric in self._metrics.items()})
            loop.state.metrics = found

        loop.run(1, None, after_step=self._update_metrics, before_end=finish)
        return found

    def _update_metrics(self, outputs: Any) -> None:
        outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
        for metric in self._metrics.values():
            if self._eval_indexes is None:
                metric.update(*outputs)
                continue
            if len(outputs) <= max(self._eval_indexes):
                raise ValueError(
                    f"eval_indexes {self._eval_indexes} exceed {len(outputs)} outputs."
                )
            loss, *rest = [outputs[index] for index in self._eval_indexes]
            metric.update(*([loss] if isinstance(metric, Loss) else rest))

    def predict(self, *predict_data: Any) -> Any:
        """The network's outputs, whole, in inference mode."""
        return self._predictor()(*predict_data)

    def infer_train_layout(
        self, train_dataset: Any, dataset_sink_mode: bool = True, sink_size: int = -1
    ) -> dict[str, tuple[Any, ...]]:
        """Plan a training step on the first batch, and return the `parameter_layout_dict`."""
        step = self.train_network.set_train().set_auto_parallel()
        if not (settings := launch.settings_for(step)).partitions:
            raise RuntimeError("infer_train_layout needs semi_auto_parallel or auto_parallel.")
        if not dataset_sink_mode:
            raise ValueError("infer_train_layout needs dataset_sink_mode=True.")
        batch = next(iter(train_dataset.create_tuple_iterator(num_epochs=1)), None)
        if batch is None:
            raise ValueError("The dataset is empty.")
        with apart(), release.compiling():
            job = launch.on_all_ranks(Job(step, tuple(map(as_input, batch)), settings))
            launch.announce(job)
            launch.plan_only(job)
        return step.parameter_layout_dict

    def infer_predict_layout(self, *predict_data: Any) -> dict[str, tuple[Any, ...]]:
        """Plan `predict` on global tensors, and return the `parameter_layout_dict`."""
        if not launch.settings_for(self.predict_network.set_auto_parallel()).partitions:
            raise RuntimeError("infer_predict_layout needs semi_auto_parallel or auto_parallel.")
        network = self._predictor()
        network.compile(*predict_data)
        return network.parameter_layout_dict

    def _predictor(self) -> Cell:
        settings = launch.settings_for(self.predict_network.set_auto_parallel())
        if settings.partitions and settings.dataset_strategy == "data_parallel":
            raise RuntimeError(
                f"In {settings.mode}, prediction needs full_batch=True or a tuple dataset_strategy."
            )
        return self.predict_network.set_train(False)


class _StageView:
    """A pipelined cell as the process of `global_rank` has it: without other stages' parameters."""

    def __init__(self, cell: Cell, plan: Plan) -> None:
        self._cell, self._plan = cell, plan

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cell, name)

    def parameters_and_names(self) -> Iterator[tuple[str, Any]]:
        partition = self._plan.partition
        rank = context.get_auto_parallel_context("global_rank")
        for path, parameter in self._cell.parameters_and_names():
            leaf = partition.graph.state.get(parameter.name)
            if leaf is None or rank in partition.home(leaf.value).ranks:
                yield path, parameter


class _Loop:
    """One call of `train` or `eval`. The state stays sharded between steps."""

    def __init__(
        self, model: Model, mode: str, network: Cell, dataset: Any, callbacks: Any
    ) -> None:
        if not hasattr(dataset, "create_tuple_iterator"):
            raise TypeError(
                "The dataset needs create_tuple_iterator and get_dataset_size; "
                f"a {type(dataset).__name__} has not."
            )
        if dataset.get_dataset_size() == 0:
            raise ValueError("The dataset is empty.")
        listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
        self.callbacks = [] if callbacks is None else listed
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"A callback must be a Callback, not {callback!r}.")
        self.network, self.dataset = network.set_auto_parallel(), dataset
        self.caller = Caller()
        self.state = SimpleNamespace(
            mode=mode,
            network=model.predict_network,
            loss_fn=model._loss_fn,
            optimizer=model._optimizer,
            parallel_mode=context.get_auto_parallel_context("parallel_mode"),
            device_number=context.get_auto_parallel_context("device_num"),
            cur_epoch_num=0,
            cur_step_num=0,
            **{
                f"{mode}_network": network,
                f"{'train' if mode == 'train' else 'valid'}_dataset": dataset,
            },
        )
        self.context = RunContext(self.state)

    def run(
        self,
        epochs: int,
        steps: int | None,
        *,
        pairs: bool = False,
        after_step: Callable[[Any], None] | None = None,
        before_end: Callable[[], None] | None = None,
    ) -> None:
        """`steps` is the length of an epoch, if that is not one pass over the dataset."""
        state = self.state
        state.epoch_num, state.batch_num = epochs, steps or self.dataset.get_dataset_size()
        passes = self._passes(-1 if steps else epochs, pairs)
        stream = itertools.chain.from_iterable(passes)
        with ExitStack() as stack:
            for callback in self.callbacks:
                stack.enter_context(callback)
            stack.callback(self.caller.settle)
            self._tell("begin")
            for state.cur_epoch_num in range(1, epochs + 1):
                self._tell("epoch_begin")
                for batch in itertools.islice(stream, steps) if steps else next(passes):
                    state.cur_step_num += 1
                    self._tell("step_begin")
                    if self.callbacks:
                        # One that evaluates or predicts leaves the shared cells in inference mode.
                        self.network.set_train(state.mode == "train")
                    if not self._step(batch, after_step):
                        return
                    self._tell("step_end")
                    if self.context.get_stop_requested():
                        break
                self._tell("epoch_end")
                if self.context.get_stop_requested():
                    break
            if before_end:
                before_end()
            self._tell("end")

    def _step(self, batch: Batch, after_step: Callable[[Any], None] | None) -> bool:
        """False if a watcher wants the job only planned."""
        # A user's callback may change anything that a trace has read.
        reuse = all(vars(type(callback)).get("_observes") for callback in self.callbacks)
        self.state.net_outputs = self.caller.call_cell(self.network, batch, reuse=reuse)
        if after_step and self.caller.ran:
            after_step(self.state.net_outputs)
        return self.caller.ran

    def _tell(self, event: str) -> None:
        for callback in self.callbacks:
            older = getattr(callback, event)
            getattr(callback, f"on_{self.state.mode}_{event}", older)(self.context)

    def _passes(self, count: int, pairs: bool) -> Iterator[Iterator[Batch]]:
        iterator = self.dataset.create_tuple_iterator(num_epochs=count, do_copy=True)
        return (self._batches(iterator, number, pairs) for number in itertools.count(1))

    def _batches(self, iterator: Any, number: int, pairs: bool) -> Iterator[Batch]:
        empty = True
        for item in iterator:
            batch = tuple(item) if isinstance(item, tuple | list) else (item,)
            if pairs and len(batch) != 2:
                raise ValueError(
                    f"With a loss_fn each item must be (data, label), not {len(batch)} tensors."
                )
            empty = False
            yield batch
        if empty:
            raise ValueError(f"The dataset gave no batch in epoch {number}.")
        if hasattr(self.dataset, "reset"):
            self.dataset.reset()
