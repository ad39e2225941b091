"""Model's evaluation, prediction and callbacks."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Model, Tensor, context, nn
from simparallel.frontend.callback import Callback, LossMonitor

RNG = np.random.default_rng(0)
W = RNG.standard_normal((4, 4))
BATCHES = [tuple(RNG.standard_normal((2, 2, 4))) for _ in range(3)]


class Dataset(list):
    get_dataset_size = list.__len__

    def create_tuple_iterator(self, num_epochs, do_copy):
        return self


def model(**options):
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    net = nn.Dense(4, 4, Tensor(W), has_bias=False)
    net.matmul.shard(((2, 1), (2, 1)))
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.0)
    return Model(net, nn.MSELoss(), optimizer, **options)


def descend(weight, x, y):
    return weight - 0.1 * 2 * (x @ weight.T - y).T @ x / y.size


class Log(Callback, list):
    def begin(self, run_context):
        self.append("begin")

    def step_end(self, run_context):
        state = run_context.original_args()
        self.append((state.cur_epoch_num, state.cur_step_num))

    def end(self, run_context):
        self.append("end")


def test_eval_gives_each_metric_over_all_batches():
    found = model(metrics={"loss", "mae", "mse", "acc"}).eval(Dataset(BATCHES))
    x, y = map(np.concatenate, zip(*BATCHES))
    errors = x @ W.T - y
    assert found == pytest.approx(
        {
            "loss": (errors**2).mean(),
            "mae": np.abs(errors).sum(1).mean(),
            "mse": (errors**2).sum(1).mean(),
            "acc": ((x @ W.T).argmax(1) == y.argmax(1)).mean(),
        }
    )


def test_predict_needs_the_full_batch_and_returns_it_whole():
    trained, x = model(), Tensor(BATCHES[0][0])
    with pytest.raises(RuntimeError, match="full_batch=True"):
        trained.predict(x)
    context.set_auto_parallel_context(full_batch=True)
    np.testing.assert_allclose(trained.predict(x).asnumpy(), BATCHES[0][0] @ W.T)
    assert trained.infer_predict_layout(x)["weight"][:3] == ([2, 2], [0, -1], [2, 4])


def test_a_callback_sees_fresh_parameters_and_its_changes_take_effect():
    class Halve(Callback):
        def step_end(self, run_context):
            weight = run_context.original_args().network.weight
            weight.set_data(weight.asnumpy() / 2)

    trained, expected = model(), W
    trained.train(1, Dataset(BATCHES), Halve())
    for batch in BATCHES:
        expected = descend(expected, *batch) / 2
    np.testing.assert_allclose(trained.predict_network.weight.asnumpy(), expected)


def test_callbacks_change_neither_dropouts_masks_nor_the_optimizers_steps():
    def trained(callbacks):
        sp.set_seed(0)
        net = nn.SequentialCell(nn.Dense(4, 4, Tensor(W), has_bias=False), nn.Dropout(0.5))
        Model(net, nn.MSELoss(), nn.Adam(net.trainable_params())).train(
            2, Dataset(BATCHES), callbacks
        )
        return net[0].weight.asnumpy()

    np.testing.assert_array_equal(trained(Callback()), trained(None))
    assert not np.array_equal(trained(None), W)


def test_a_sink_size_cuts_epochs_across_the_datasets_passes():
    trained, log, expected = model(), Log(), W
    trained.train(2, Dataset(BATCHES), [log], sink_size=2)
    assert log == ["begin", (1, 1), (1, 2), (2, 3), (2, 4), "end"]
    for batch in [*BATCHES, BATCHES[0]]:
        expected = descend(expected, *batch)
    np.testing.assert_allclose(trained.predict_network.weight.asnumpy(), expected)


def test_a_callback_can_stop_the_run():
    class Stop(Callback):
        def step_end(self, run_context):
            run_context.request_stop()

    log = Log()
    model().train(5, Dataset(BATCHES), [Stop(), log])
    assert log == ["begin", (1, 1), "end"]


def test_the_loss_monitor_prints_the_loss_and_stops_at_nan(capsys):
    x, y = BATCHES[0]
    with pytest.raises(ValueError, match="nan at epoch: 1 step: 2"):
        model().train(1, Dataset([(x, y), (x, y * np.nan)]), LossMonitor())
    where, _, loss = capsys.readouterr().out.partition(", loss is ")
    assert (where, float(loss)) == ("epoch: 1 step: 1", pytest.approx(((x @ W.T - y) ** 2).mean()))


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: model().eval(Dataset(BATCHES)), ValueError, "needs metrics"),
        (lambda: model(metrics={"bleu"}), sp.Unsupported, "'bleu'"),
        (lambda: model(speed=3), ValueError, "no option 'speed'"),
        (lambda: model().train(1, Dataset(BATCHES), print), TypeError, "must be a Callback"),
        (lambda: Model(nn.ReLU(), metrics={"acc"}), ValueError, "loss_fn or an eval_network"),
    ],
)
def test_a_mistake_is_named(act, error, message):
    with pytest.raises(error, match=message):
        act()


@pytest.mark.parametrize("event", ["begin", "step_begin", "epoch_end"])
@pytest.mark.parametrize(
    "act",
    [
        lambda model: model.eval(Dataset(BATCHES)),
        lambda model: model.predict(Tensor(BATCHES[0][0])),
        lambda model: model.predict_network.set_train(False),
    ],
    ids=["eval", "predict", "set_train"],
)
def test_training_goes_on_in_training_mode_after_a_callback_evaluates(event, act):
    class Doubles(nn.Cell):
        def construct(self, x):
            return x if self.training else 2 * x

    net = nn.SequentialCell(nn.Dense(4, 4, Tensor(W), has_bias=False), Doubles())
    trained = Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 0.1), {"loss"})
    callback, expected = Callback(), W
    setattr(callback, event, lambda _: act(trained))
    trained.train(2, Dataset(BATCHES), callback)
    for batch in BATCHES * 2:
        expected = descend(expected, *batch)
    np.testing.assert_allclose(net[0].weight.asnumpy(), expected)


def test_accuracy_takes_class_numbers_and_rows_that_pick_one_class():
    accuracy, scores = nn.Accuracy("classification"), np.array([[0.1, 0.9], [0.2, 0.8]])
    accuracy.update(scores, [1, 0])
    accuracy.update(scores, [[0, 1], [0.1, 0.9]])
    assert accuracy.eval() == 0.75
    for given, labels in ((scores[:, :1], [[1], [0]]), (scores, [[1, 1], [0, 0]])):
        with pytest.raises(ValueError, match="must each pick one of several"):
            accuracy.update(given, labels)
    with pytest.raises(sp.Unsupported, match="multilabel"):
        nn.Accuracy("multilabel")
