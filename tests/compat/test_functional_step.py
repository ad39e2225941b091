"""MindSpore 2's functional step is sharded, watched and checked as a cell is."""

import numpy as np
import pytest

import simparallel as sp
from simparallel.testing.watch import Watch
from simparallel.tracing.job import Job

X, Y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
W = np.eye(4, dtype=np.float32) / 2


def descended(steps):
    w = W.astype(float)
    for _ in range(steps):
        w -= (X @ w.T - Y).T @ X / Y.size
    return w


def parts(ms, traces=None):
    net = ms.nn.Dense(4, 4, ms.Tensor(W), has_bias=False)
    net.matmul.shard(((2, 1), (2, 1)))
    optimizer = ms.nn.SGD(net.trainable_params(), 0.5)

    def forward(x, y):
        if traces is not None:
            traces.append(x.shape)
        return ms.nn.MSELoss()(output := net(x), y), output

    return net, optimizer, ms.value_and_grad(forward, None, optimizer.parameters, has_aux=True)


def stepping(optimizer, gradient):
    def step(x, y):
        (loss, output), gradients = gradient(x, y)
        optimizer(gradients)
        return loss, output

    return step


def semi_auto(ms, **options):
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4, **options)


@pytest.mark.parametrize("form", ["jit", "AutoParallel", "line by line", "graph mode"])
def test_each_form_of_the_step_trains_and_is_checked_once(ms, form):
    semi_auto(ms)
    ms.set_context(mode=ms.GRAPH_MODE if form == "graph mode" else ms.PYNATIVE_MODE)
    net, *rest = parts(ms)
    wrap = {"jit": ms.jit, "AutoParallel": ms.parallel.auto_parallel.AutoParallel}
    step = wrap.get(form, lambda function: function)(stepping(*rest))
    with Watch() as watch:
        outputs = [step(ms.Tensor(X), ms.Tensor(Y))[1] for _ in range(3)]
    jobs = 1 if form in wrap else 2  # the gradient, and the update
    assert [(x["verdict"], x["devices"]) for x in watch.records] == [("checked", 4)] * jobs
    np.testing.assert_allclose(net.weight.asnumpy(), descended(3), atol=1e-6)
    np.testing.assert_allclose(outputs[-1].asnumpy(), X @ descended(2).T, atol=1e-5)


def test_an_optimizer_that_is_called_by_itself_updates_each_ranks_slice(ms):
    semi_auto(ms)
    net, _, gradient = parts(ms)
    optimizer = ms.nn.Momentum(net.trainable_params(), 0.5, 0.0)
    with Watch():
        stepping(optimizer, gradient)(ms.Tensor(X), ms.Tensor(Y))
    (runner,) = optimizer._get_caller()._runners
    graph, home = runner.plan.partition.graph, runner.plan.partition.home
    assert {home(graph.state[x].value).splits for x in ("weight", "moments.weight")} == {(2, 1)}
    assert not runner.plan.collectives
    np.testing.assert_allclose(net.weight.asnumpy(), descended(1), atol=1e-6)


@pytest.fixture
def traces(monkeypatch):
    """Grows with every trace."""
    found, trace = [], Job.trace
    monkeypatch.setattr(Job, "trace", lambda job, **how: found.append(job) or trace(job, **how))
    return found


def test_a_gradient_function_is_traced_again_only_when_something_that_it_reads_changes(ms, traces):
    net, config = ms.nn.Dense(4, 4, ms.Tensor(W), has_bias=False), {"scale": 1.0}
    gradient = ms.grad(lambda x: (net(x) * config["scale"]).sum())
    found = []
    for scale in (1.0, 1.0, 1.0, 3.0, 3.0):
        config["scale"] = scale
        found.append((gradient(ms.Tensor(X)).asnumpy()[0, 0], len(traces)))
    assert found == [(0.5, 1), (0.5, 1), (0.5, 1), (1.5, 2), (1.5, 2)]


def test_a_gradient_function_that_may_act_unseen_runs_at_every_call(ms):
    factors, log = np.ones(1), []

    def logged(x):
        log.append(x.shape)
        return x.sum()

    scaled, logging = ms.grad(lambda x: x.sum() * float(factors[0])), ms.grad(logged)
    scale = ms.Parameter(0.0)
    resetting = ms.grad(lambda x: (scale.set_data(5.0) * x).sum())
    for factor in (1, 2, 3):
        factors[0] = factor
        log.clear()
        assert scaled(ms.Tensor(X)).asnumpy()[0, 0] == factor
        logging(ms.Tensor(X))
        assert log == [X.shape]
        scale.set_data(np.array(factor))
        assert resetting(ms.Tensor(X)).asnumpy()[0, 0] == 5


@pytest.mark.parametrize("as_dict", [False, True])
def test_bprop_gives_the_gradients_of_internal_params_and_leaves_others_none(ms, as_dict):
    """The values are those of MindSpore 2.10."""

    class Net(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.w, self.v = ms.Parameter(W[0] + 2), ms.Parameter(W[0] + 1)
            self.internal_params = (self.w,)

        def construct(self, x):
            return x * self.w * self.v

        def bprop(self, x, out, dout):
            return ((dout * 7,), {self.w: dout * 5}) if as_dict else (dout * 7, dout * 5)

    net = Net()
    dx, (dw, dv) = ms.grad(net, 0, net.trainable_params())(ms.Tensor(X[0]))
    assert [set(x.asnumpy()) for x in (dx, dw, dv)] == [{7}, {5}, {0}]


def test_compile_takes_one_ranks_inputs_which_may_come_in_layouts(ms):
    layout = ms.Layout((2, 2), ("dp", "mp"))
    semi_auto(ms, dataset_strategy=(layout("mp", "dp"),))
    net = ms.nn.Dense(8, 4)
    net.compile(ms.Tensor(X))
    assert net.parameter_layout_dict["x"][:3] == ([2, 2], [0, 1], [8, 4])


def test_a_dynamic_axis_of_a_table_cannot_be_split(ms):
    semi_auto(ms, full_batch=True)
    signature = ms.Tensor(shape=[None, 4], dtype=ms.float32)

    def lookup(*strategy):
        gather = ms.ops.Gather().shard(strategy)
        step = ms.jit(lambda x: gather(x, ms.Tensor([1, 0]), 0), input_signature=signature)
        return step(ms.Tensor(X)).asnumpy()

    np.testing.assert_array_equal(lookup((1, 4), (1,)), X[[1, 0]])
    with pytest.raises(sp.StrategyError, match="dynamic axis 0"):
        lookup((4, 1), (1,))


def test_a_step_is_traced_once_for_each_signature_and_all_of_them_share_the_state(ms):
    semi_auto(ms)
    traces = []
    net, *rest = parts(ms, traces)
    step = ms.jit(stepping(*rest))
    for copies in (1, 2, 1, 2):
        step(ms.Tensor(np.tile(X, (copies, 1))), y=ms.Tensor(np.tile(Y, (copies, 1))))
    assert traces == [(32, 4), (64, 4)]
    np.testing.assert_allclose(net.weight.asnumpy(), descended(4), atol=1e-6)
    net.weight.set_data(W)
    step(ms.Tensor(X), y=ms.Tensor(Y))
    np.testing.assert_allclose(net.weight.asnumpy(), descended(1), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Strategies are ignored")
@pytest.mark.parametrize(("mean", "times"), [(True, 1), (False, 4)])
def test_the_reducer_sums_or_averages_over_ranks_that_are_all_alike(ms, mean, times):
    ms.set_auto_parallel_context(parallel_mode="data_parallel", device_num=4, gradients_mean=mean)
    _, optimizer, gradient = parts(ms)
    (found,) = ms.nn.DistributedGradReducer(optimizer.parameters)(gradient(X, Y)[1])
    np.testing.assert_allclose(found.asnumpy(), times * 2 * (W - descended(1)), atol=1e-5)


def test_grad_gives_what_its_arguments_ask_for(ms):
    w = ms.Parameter(ms.Tensor(3.0), "w")
    a, b = ms.Tensor(5.0), ms.Tensor(7.0)

    def function(a, b):
        return a * b * w, a + b

    def numbers(nested):
        return [numbers(x) for x in nested] if isinstance(nested, tuple) else nested.item()

    assert numbers(ms.grad(function)(a, b)) == 22
    assert numbers(ms.grad(function, (0, 1), has_aux=True)(a, b)) == [[21, 15], [12]]
    assert numbers(ms.value_and_grad(function, 1, [w], True)(a, b)) == [[105, 12], [15, [35]]]
    assert numbers(ms.grad(function, None, w)(a, b)) == 35


def test_line_by_line_a_gradient_sees_its_free_variables_change(ms):
    factors = [2.0]
    gradient = ms.grad(lambda x: x * factors[-1])
    first = gradient(ms.Tensor(1.0)).item()
    factors.append(5.0)
    assert (first, gradient(ms.Tensor(1.0)).item()) == (2, 5)


def test_bprop_is_the_gradient_on_any_number_of_ranks(ms):
    class Rounded(ms.nn.Cell):
        def construct(self, x, y):
            return ms.ops.round(x * y)

        def bprop(self, x, y, out, dout):
            return dout * y, dout * out

    def net(x, y):
        return Rounded()(x * 2, y) * 3

    of_x, of_y = sp.simulate(net, X, Y, devices=4, input_grads=True).input_grads
    np.testing.assert_allclose(of_x.full(), 6 * Y, rtol=1e-6)
    np.testing.assert_allclose(of_y.full(), 3 * np.round(2 * X * Y))
    assert sp.check(net, X, Y, devices=4).verdict == "checked"


def test_the_operators_of_a_sharded_function_follow_its_inputs(ms):
    matmul = ms.parallel.shard(ms.mint.matmul, in_strategy=((1, 4), (4, 1)))
    run = sp.simulate(lambda x, w: matmul(x, w), X, W, devices=4, dataset_strategy="full_batch")
    assert [event.kind for event in run.trace] == ["all_reduce"]
    np.testing.assert_allclose(run.output.full(), X @ W, rtol=1e-6)


def test_a_parameter_plan_and_reshard_lay_tensors_out(ms):
    layout = ms.Layout((2, 2), ("dp", "mp"))
    net = ms.nn.Dense(4, 4).shard(((2, 1),), parameter_plan={"self.weight": (1, 4)})
    wanted = layout("None", "mp")
    run = sp.simulate(lambda x: ms.reshard(net(x), wanted), X, devices=4)
    assert (run.params["weight"].layout.splits, run.output.layout.splits) == ((1, 4), (1, 2))


@pytest.mark.parametrize(("divisor", "sizes"), [(4, [8, 12, 20]), (2, None)])
def test_a_dynamic_dimension_is_checked_at_sizes_that_its_divisor_allows(ms, divisor, sizes):
    semi_auto(ms, full_batch=True)
    seen = set()

    class Net(ms.nn.Cell):
        def construct(self, x):
            seen.add(len(x))
            return ms.ops.Tanh().shard(((4, 1),))(x)

    net = Net().set_auto_parallel()
    net.set_inputs(ms.Tensor(shape=[ms.Symbol(divisor=divisor), 4], dtype=ms.float32))
    if sizes is None:
        with pytest.raises(sp.StrategyError, match="4 does not divide 6"):
            net(ms.Tensor(X))
        return
    with Watch() as watch:
        net(ms.Tensor(X))
    assert (sorted(seen), [x["verdict"] for x in watch.records]) == (sizes, ["checked"] * 3)
    with pytest.raises(ValueError, match=r"shape \(6, 4\), but set_inputs"):
        net(ms.Tensor(X[:6]))


def test_a_model_trains_a_pipeline_that_autoparallel_wraps_and_calls_the_newer_hooks(ms):
    class Counter(ms.train.Callback):
        steps = 0

        def on_train_step_end(self, run_context):
            self.steps += 1

    ms.set_auto_parallel_context(device_num=4)
    layers = ms.nn.SequentialCell(ms.nn.Dense(4, 4, ms.Tensor(W), has_bias=False), ms.nn.Identity())
    stages = {"_backbone": 0, "_loss_fn": 1}
    net = ms.parallel.nn.Pipeline(ms.nn.WithLossCell(layers, ms.nn.MSELoss()), 2, stages)
    net = ms.parallel.auto_parallel.AutoParallel(net)
    net.pipeline(stages=2)
    data, counter = ms.dataset.NumpySlicesDataset((X, Y), shuffle=False).batch(8), Counter()
    with Watch() as watch:
        ms.Model(net, optimizer=ms.nn.SGD(net.trainable_params(), 0.25)).train(2, data, counter)
    assert (watch.summary()["devices"], counter.steps) == (4, 2)
    np.testing.assert_allclose(layers[0].weight.asnumpy(), descended(2), atol=1e-6)


@pytest.mark.parametrize("kind", ["function", "parameter", "tensor", "dict", "list"])
def test_a_gradient_function_sees_an_attribute_that_was_added_to_anything(ms, kind):
    holder = {
        "function": lambda: None,
        "parameter": ms.Parameter(0.0),
        "tensor": ms.Tensor(0.0),
        "dict": type("Options", (dict,), {})(),
        "list": type("Items", (list,), {})(),
    }[kind]
    gradient = ms.grad(lambda x: x * holder.factor)
    for holder.factor in (2.0, 3.0):
        assert gradient(ms.Tensor(1.0)).asnumpy() == holder.factor


def test_a_clone_in_a_step_has_that_steps_values_and_no_gradient(ms):
    w = ms.Parameter(1.0, "w")
    gradient = ms.jit(ms.grad(lambda x: x * w * w.clone(), None, w))
    for value in (2.0, 3.0):
        w.set_data(np.array(value))
        assert gradient(ms.Tensor(1.0)).asnumpy() == value


def test_a_frozen_weight_has_a_gradient_only_in_compiled_code(ms):
    """The values are those of MindSpore 2.10."""
    semi_auto(ms)
    net, optimizer, gradient = parts(ms)
    net.weight.requires_grad = False
    inputs = ms.Tensor(X), ms.Tensor(Y)
    with Watch():
        stepping(optimizer, gradient)(*inputs)
    np.testing.assert_array_equal(net.weight.asnumpy(), W)
    ms.jit(stepping(optimizer, gradient))(*inputs)
    np.testing.assert_allclose(net.weight.asnumpy(), descended(1), atol=1e-6)


def test_grad_operation_outside_a_cell_is_sharded_and_checked(ms):
    semi_auto(ms)
    net, optimizer, _ = parts(ms)
    operation = ms.ops.GradOperation(get_by_list=True)
    gradient = operation(lambda x, y: ((net(x) - y) ** 2).mean(), optimizer.parameters)
    with Watch() as watch:
        (found,) = gradient(ms.Tensor(X), ms.Tensor(Y))
    assert [(x["verdict"], x["devices"]) for x in watch.records] == [("checked", 4)]
    np.testing.assert_allclose(W - found.asnumpy() / 2, descended(1), atol=1e-6)
