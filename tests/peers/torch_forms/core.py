"""PyTorch forms of the core operators.

Every module in this folder has FORMS: {operator name: function(op, *tensors)}. A form returns the
leading outputs, with the operator's own gradient. None says that PyTorch has no such operator.
"""

import torch
from torch.nn import functional as F


def _pads(size, taps, stride, dilation=1):
    total = max(0, (-(-size // stride) - 1) * stride + dilation * (taps - 1) + 1 - size)
    return total // 2, total - total // 2


def _same(x, kernel, stride, dilation=(1, 1), value=0.0):
    rows, columns = map(_pads, x.shape[2:], kernel, stride, dilation)
    return F.pad(x, (*columns, *rows), value=value)


def dtype_of(op):
    return getattr(torch, op.type.name)


def conv(op, x, w):
    stride, dilation = op.stride[2:], op.dilation[2:]
    if op.pad_mode == "same":
        x = _same(x, w.shape[2:], stride, dilation)
    else:
        x = F.pad(x, (*op.pad[2:], *op.pad[:2]))
    return F.conv2d(x, w, None, stride, 0, dilation, op.group)


def _pooled(op, x, value):
    kernel, stride = op.kernel_size[2:], op.strides[2:]
    return _same(x, kernel, stride, value=value) if op.pad_mode == "same" else x, kernel, stride


def max_pool_with_argmax(op, x):
    y, index = F.max_pool2d(*_pooled(op, x, -torch.inf), return_indices=True)
    places = torch.arange(x[0, 0].numel(), dtype=x.dtype).reshape(1, 1, *x.shape[2:])
    channels = torch.arange(x.shape[1]).reshape(-1, 1, 1) * places.numel()
    return y, _pooled(op, places, -1)[0].flatten()[index].long() + channels


def max_pool_gradient(op, x, dy, argmax):
    """PyTorch pads only evenly, so it works on the padded image, whose places differ."""
    places = torch.arange(x[0, 0].numel()).reshape(x.shape[2:])
    padded, kernel, stride = _pooled(op, places[None, None], -1)
    inside = (padded.flatten() >= 0).nonzero()[:, 0]
    dx = torch.ops.aten.max_pool2d_with_indices_backward(
        dy,
        _pooled(op, x, 0)[0],
        kernel,
        stride,
        0,
        1,
        False,
        inside[argmax.long() % places.numel()],
    )
    return dx.flatten(2)[..., inside].reshape(x.shape)


def avg_pool(op, x):
    return F.avg_pool2d(*_pooled(op, x, 0)) / F.avg_pool2d(*_pooled(op, torch.ones_like(x), 0))


def batch_norm(op, x, gamma, beta, mean, variance):
    moving = mean.detach().clone(), variance.detach().clone()
    return F.batch_norm(x, *moving, gamma, beta, op.is_training, op.momentum, op.epsilon)


def layer_norm(op, x, gamma, beta):
    axes = tuple(range(op.begin_norm_axis, x.ndim))
    y = F.layer_norm(x, x.shape[op.begin_norm_axis :], eps=op.epsilon) * gamma + beta
    return y, x.mean(axes, keepdim=True), x.var(axes, correction=0, keepdim=True)


def one_hot(op, indices, on, off):
    return torch.where(F.one_hot(indices.long(), op.depth).bool(), on, off).movedim(-1, op.axis)


def cross_entropy(op, logits, labels):
    """MindSpore's gradient treats each row of labels as if it summed to 1."""
    labels = labels.detach()
    excess = (1 - labels.sum(1)) * logits.logsumexp(1)
    loss = F.cross_entropy(logits, labels, reduction="none") + (excess - excess.detach())
    return loss, logits.softmax(1) - labels


def reduction(function):
    return lambda op, x: function(x, op.axis or tuple(range(x.ndim)), op.keep_dims)


FORMS = {
    "Add": lambda op, a, b: a + b,
    "AvgPool": avg_pool,
    "BatchNorm": batch_norm,
    "BiasAdd": lambda op, x, b: (x.movedim(1, -1) + b).movedim(-1, 1),
    "Cast": lambda op, x: x.clone(),
    "Conv2D": conv,
    "Exp": lambda op, x: x.exp(),
    "Fill": lambda op: torch.full(op.shape, op.value, dtype=dtype_of(op)),
    "Identity": lambda op, x: x.clone(),
    "LayerNorm": layer_norm,
    "Log": lambda op, x: x.log(),
    "MatMul": lambda op, a, b: (a.T if op.transpose_a else a) @ (b.T if op.transpose_b else b),
    "MaxPool": lambda op, x: F.max_pool2d(*_pooled(op, x, -torch.inf)),
    "MaxPoolGradWithArgmax": max_pool_gradient,
    "MaxPoolWithArgmax": max_pool_with_argmax,
    "Mul": lambda op, a, b: a * b,
    "Neg": lambda op, x: -x,
    "OneHot": one_hot,
    "PReLU": lambda op, x, slope: F.prelu(x, slope),
    "Range": lambda op: torch.arange(op.start, op.limit, op.delta, dtype=dtype_of(op)),
    "ReLU": lambda op, x: x.relu(),
    "RealDiv": lambda op, a, b: a / b,
    "ReduceMax": reduction(torch.amax),
    "ReduceMean": reduction(torch.mean),
    "ReduceSum": reduction(torch.sum),
    "Reshape": lambda op, x: x.reshape(op.shape),
    "SoftmaxCrossEntropyWithLogits": cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": lambda op, x, y: F.cross_entropy(x, y.long()),
    "Sqrt": lambda op, x: x.sqrt(),
    "StopGradient": lambda op, x: x.detach(),
    "Sub": lambda op, a, b: a - b,
    "VirtualLoss": lambda op, x: x.square().mean().reshape(1),
}
