"""ResNet-50 as explicit graphs. Each layer returns its output and its own backward pass."""

import numpy as np

from simparallel import ops
from simparallel.engine import Assign, Constant, Data, Graph, Variable


def initialiser(model):
    """Assigns the model's values to variables of the same names, and zeros to the velocities."""
    with Graph() as graph:
        for parameter in model.get_parameters():
            name, values = parameter.name, parameter.asnumpy()
            Assign(Variable(name, values.shape, values.dtype), Constant(values))
            if parameter.requires_grad:
                velocity = Variable(f"moments.{name}", values.shape, values.dtype)
                Assign(velocity, Constant(np.zeros_like(values)))
    return graph


def trainer(model, images, rate, momentum, ways):
    """One step on `images`' shape. Only the model's parameter names and shapes are used."""
    with Graph() as graph:
        net = _Network(model, ways, Constant(rate, np.float64), Constant(momentum, np.float64))
        x = Data("images", images.shape, images.dtype)
        graph.set_outputs(net.step(x, Data("labels", (len(images),), np.int32)))
    return graph


class _Network:
    def __init__(self, model, ways, rate, momentum):
        self.held = {p.name: Variable(p.name, p.shape, p.dtype) for p in model.get_parameters()}
        (self.batch, self.channels), self.rate, self.momentum = ways, rate, momentum
        self.tiles = (*ways, 1, 1)

    def update(self, name, gradient):
        weight = self.held[name]
        velocity = Variable(f"moments.{name}", weight.shape, weight.dtype)
        ops.ApplyMomentum()(weight, velocity, self.rate, gradient, self.momentum)

    def unit(self, name, x, stride=1, active=True, **padding):
        weight = self.held[f"{name}.conv.weight"]
        parts = ("gamma", "beta", "moving_mean", "moving_variance")
        gamma, *others = [self.held[f"{name}.norm.{part}"] for part in parts]
        form = {"stride": stride, **(padding or {"pad_mode": "same"})}
        sizes = weight.shape[0], weight.shape[2:]
        rows, filters, vector = (self.batch, 1, 1, 1), (self.channels, 1, 1, 1), (self.channels,)
        z = ops.Conv2D(*sizes, **form).shard((rows, filters))(x, weight)
        norm = ops.BatchNorm(True, 1e-5, 0.1).shard((self.tiles, *[vector] * 4))
        y, mean, variance, *_ = norm(z, gamma, *others)
        y = ops.ReLU().shard((self.tiles,))(y) if active else y

        def backward(dy):
            dy = ops.ReluGrad().shard((self.tiles, self.tiles))(dy, y) if active else dy
            grad = ops.BatchNormGrad(True, 1e-5).shard((self.tiles, self.tiles, *[vector] * 3))
            dz, dgamma, dbeta = grad(dy, z, gamma, mean, variance)
            to_input = ops.Conv2DBackpropInput(*sizes, **form).shard((self.tiles, filters))
            to_filter = ops.Conv2DBackpropFilter(*sizes, **form).shard((self.tiles, rows))
            dx = to_input(dz, weight, x.shape)
            self.update(f"{name}.conv.weight", to_filter(dz, x, weight.shape))
            self.update(f"{name}.norm.gamma", dgamma)
            self.update(f"{name}.norm.beta", dbeta)
            return dx

        return y, backward

    def bottleneck(self, index, x):
        name = f"blocks.{index}"
        projects = f"{name}.skip.conv.weight" in self.held
        stride = 2 if projects and index else 1
        y, first = self.unit(f"{name}.reduce", x, stride)
        y, second = self.unit(f"{name}.spatial", y)
        y, third = self.unit(f"{name}.expand", y, active=False)
        shortcut, skip = self.unit(f"{name}.skip", x, stride, False) if projects else (x, None)
        out = ops.ReLU().shard((self.tiles,))(ops.Add().shard((self.tiles,) * 2)(y, shortcut))

        def backward(dout):
            dsum = ops.ReluGrad()(dout, out)
            return first(second(third(dsum))) + (skip(dsum) if projects else dsum)

        return out, backward

    def pool(self, x):
        y, argmax = ops.MaxPoolWithArgmax(3, 2, "same")(x)
        return y, lambda dy: ops.MaxPoolGradWithArgmax(3, 2, "same")(x, dy, argmax)

    def step(self, x, labels):
        x, backward = self.unit("stem", x, 2, pad_mode="pad", pad=(2, 3, 2, 3))
        passes = [backward]
        x, backward = self.pool(x)
        passes.append(backward)
        for index in range(sum(name.endswith("spatial.conv.weight") for name in self.held)):
            x, backward = self.bottleneck(index, x)
            passes.append(backward)
        weight, bias = self.held["head.weight"], self.held["head.bias"]
        features = ops.ReduceMean()(x, (2, 3))
        logits = ops.BiasAdd()(ops.MatMul(transpose_b=True)(features, weight), bias)
        hot = ops.OneHot()(labels, len(bias), Constant(1, x.dtype), Constant(0, x.dtype))
        losses, slope = ops.SoftmaxCrossEntropyWithLogits()(logits, hot)

        dlogits = slope / len(slope)
        dfeatures = ops.MatMul()(dlogits, weight) / (x.shape[2] * x.shape[3])
        self.update(
            "head.weight",
            ops.MatMul(transpose_a=True).shard(((self.batch, 1), (self.batch, 1)))(
                dlogits, features
            ),
        )
        self.update("head.bias", ops.BiasAddGrad()(dlogits))
        gradient = ops.BroadcastTo(x.shape)(dfeatures.reshape(*features.shape, 1, 1))
        for backward in reversed(passes):
            gradient = backward(gradient)
        return losses.mean()
