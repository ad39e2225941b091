"""Each named backward operator gives the derived gradient, under every legal strategy."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.engine import Data, Graph, Session, building
from simparallel.planner import Settings, strategy

RNG = np.random.default_rng(0)
X, W, GAMMA = RNG.normal(size=(4, 4, 8, 8)), RNG.normal(size=(4, 4, 3, 3)), RNG.normal(size=4)
FORM = {"out_channel": 4, "kernel_size": 3, "pad_mode": "same", "stride": 2}
convolve, pool = ops.Conv2D(**FORM), ops.MaxPoolWithArgmax(3, 2, "same")


def derived(forward, *inputs):
    """An upstream gradient, and the inputs' gradients from automatic differentiation."""
    dy = RNG.normal(size=forward(*map(sp.Tensor, inputs)).shape)
    found = ops.GradOperation(get_all=True, sens_param=True)(forward)(*inputs, dy)
    return dy, [x.asnumpy() for x in found]


def input_gradient():
    dy, (dx, _) = derived(convolve, X, W)
    return ops.Conv2DBackpropInput(**FORM), [dy, W], [X.shape], [dx]


def filter_gradient():
    dy, (_, dw) = derived(convolve, X, W)
    return ops.Conv2DBackpropFilter(**FORM), [dy, X], [W.shape], [dw]


def batch_norm_gradient():
    mean, variance = sp.Parameter(GAMMA, "mean"), sp.Parameter(np.ones(4), "variance")

    def normalise(x, gamma, beta):
        return ops.BatchNorm(True)(x, gamma, beta, mean, variance)[0]

    dy, expected = derived(normalise, X, GAMMA, GAMMA)
    statistics = X.mean((0, 2, 3)), X.var((0, 2, 3))
    return ops.BatchNormGrad(True), [dy, X, GAMMA, *statistics], [], expected


def relu_gradient():
    dy = RNG.normal(size=X.shape)
    return ops.ReluGrad(), [dy, X.clip(0)], [], [dy * (X > 0)]


def pool_gradient():
    dy, expected = derived(lambda x: pool(x)[0], X)
    argmax = pool(sp.Tensor(X))[1].asnumpy()
    return ops.MaxPoolGradWithArgmax(3, 2, "same"), [X, dy, argmax], [], expected


def bias_gradient():
    return ops.BiasAddGrad(), [X], [], [X.sum((0, 2, 3))]


@pytest.mark.parametrize("options", [{"devices": 4}, {"devices": 3, "rules": "any"}], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        input_gradient,
        filter_gradient,
        batch_norm_gradient,
        relu_gradient,
        pool_gradient,
        bias_gradient,
    ],
)
def test_every_legal_strategy_gives_the_gradient(case, options):
    primitive, arrays, sizes, expected = case()

    def built():
        with Graph() as graph:
            inputs = [Data(str(index), x.shape, x.dtype) for index, x in enumerate(arrays)]
            found = primitive(*inputs, *sizes)
            graph.set_outputs(*found if isinstance(found, tuple) else [found])
        return graph

    (node,) = building.built(built()).nodes
    choices = strategy.legal(node, Settings(**options), options["devices"])
    assert all(any(choice[0][dim] > 1 for choice in choices) for dim in range(4))
    session = Session(**options)
    for choice in choices:
        primitive.shard(choice)
        assert [*session.add_graph(choice, built()).strategies.values()] == [choice]
        output = session.run_graph(choice, arrays).output
        for found, right in zip(output if len(expected) > 1 else [output], expected, strict=True):
            np.testing.assert_allclose(found.full(), right, atol=1e-12)
        assert session.check_graph(choice, arrays)


def test_an_argmax_outside_its_window_is_refused():
    primitive, (x, dy, argmax), _, _ = pool_gradient()
    argmax[0, 0, 0, 0] = 63
    with pytest.raises(ValueError, match="argmax outside its window"):
        primitive(sp.Tensor(x), sp.Tensor(dy), sp.Tensor(argmax))


def test_the_gradient_of_relu_does_not_broadcast():
    with pytest.raises(ValueError, match="dy and y in one shape"):
        ops.ReluGrad()(sp.Tensor(X), sp.Tensor(X[0]))


def test_a_shape_that_the_convolution_does_not_fit_is_refused():
    primitive, (dy, w), _, _ = input_gradient()
    with pytest.raises(ValueError, match=r"Conv2DBackpropInput.* is 4 where 8 is needed"):
        primitive(sp.Tensor(dy), sp.Tensor(w), (4, 4, 16, 16))
    with pytest.raises(TypeError, match="2 tensors and then the shape"):
        primitive(sp.Tensor(dy), sp.Tensor(w))
