"""PyTorch forms of the element-wise operators, reductions, products, losses and resizing."""

import torch
from torch.nn import functional as F

from tests.peers.torch_forms.core import conv

_PLAIN = {
    "Abs": torch.abs,
    "ACos": torch.acos,
    "Acosh": torch.acosh,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atan2": torch.atan2,
    "Atanh": torch.atanh,
    "BesselI0e": torch.special.i0e,
    "BesselI1e": torch.special.i1e,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Div": torch.div,
    "DivNoNan": torch.div,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Erfc": torch.erfc,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "FloorMod": torch.remainder,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "Inv": torch.reciprocal,
    "IsFinite": torch.isfinite,
    "IsInf": torch.isinf,
    "IsNan": torch.isnan,
    "Lerp": torch.lerp,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Log1p": torch.log1p,
    "LogicalAnd": torch.logical_and,
    "LogicalNot": torch.logical_not,
    "LogicalOr": torch.logical_or,
    "LogicalXor": torch.logical_xor,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Mish": F.mish,
    "Mod": torch.fmod,
    "MulNoNan": torch.mul,
    "NotEqual": torch.ne,
    "OnesLike": torch.ones_like,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "ReLU6": F.relu6,
    "Rint": torch.round,
    "Round": torch.round,
    "Rsqrt": torch.rsqrt,
    "Select": torch.where,
    "SeLU": F.selu,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Square": torch.square,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
    "TruncateMod": torch.fmod,
    "Xdivy": torch.div,
    "Xlogy": torch.xlogy,
    "ZerosLike": torch.zeros_like,
    "HSwish": F.hardswish,
}


def _along_axes(function):
    """PyTorch takes one axis, so several are moved to the end and merged."""

    def form(op, x):
        axes = op.axis if isinstance(op.axis, tuple) else (op.axis,)
        last = tuple(range(-len(axes), 0))
        moved = x.movedim(axes, last)
        return function(moved.flatten(last[0]), -1).reshape(moved.shape).movedim(last, axes)

    return form


def _reduction(function):
    def form(op, x):
        for axis in sorted(op.axis or range(x.ndim), reverse=True):
            x = function(x, axis, op.keep_dims)
        return x

    return form


def _scan(function, identity):
    def form(op, x):
        x = x.flip(op.axis) if op.reverse else x
        if op.exclusive:
            x = x.roll(1, op.axis).index_fill(op.axis, torch.tensor(0), identity)
        x = function(x, op.axis)
        return x.flip(op.axis) if op.reverse else x

    return form


def _positions(size, count, align_corners):
    if align_corners:
        return torch.linspace(0, size - 1, count, dtype=torch.float64)
    return torch.arange(count, dtype=torch.float64) * size / count


def _sampled(op, x, mode, nudge=0.0):
    """grid_sample takes the positions that interpolate has no option for."""
    rows, columns = (
        (_positions(size, count, op.align_corners) + nudge + 0.5) * 2 / size - 1
        for size, count in zip(x.shape[2:], op.size)
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    return F.grid_sample(x, grid.expand(len(x), -1, -1, -1), mode, "border", False)


def bilinear(op, x):
    if op.align_corners or op.half_pixel_centers:
        return F.interpolate(x, op.size, mode="bilinear", align_corners=op.align_corners)
    return _sampled(op, x, "bilinear")


def nearest(op, x):
    return _sampled(op, x, "nearest", 1e-9) if op.align_corners else F.interpolate(x, op.size)


def conv_transpose(op, x, w):
    image = torch.zeros(op.input_sizes, dtype=x.dtype, requires_grad=True)
    return torch.autograd.grad(conv(op.backprop, image, w), image, x, create_graph=True)


def dropout(op, x, count):
    """PyTorch's generator draws another mask, so its dropout is given ours."""
    mask = torch.tensor(op.reference(x.detach().numpy(), count.numpy())[1])
    return torch.ops.aten.native_dropout_backward(x, mask, 1 / op.keep_prob)


def binary_cross_entropy(op, x, y, weight=None):
    weight = None if weight is None else weight.detach().expand_as(x)
    return F.binary_cross_entropy(x, y.detach(), weight, reduction=op.reduction)


def with_logits(op, x, y, *rest):
    weight, positive = (tensor.detach() for tensor in rest)
    return F.binary_cross_entropy_with_logits(
        x, y, weight, reduction=op.reduction, pos_weight=positive
    )


def kl_div(op, x, y):
    losses = F.kl_div(x, y, reduction="none")
    return losses if op.reduction == "none" else getattr(losses, op.reduction)()


FORMS = {name: lambda op, *inputs, f=f: f(*inputs) for name, f in _PLAIN.items()} | {
    "AddN": lambda op, *terms: torch.stack(terms).sum(0),
    "ApproximateEqual": lambda op, a, b: torch.isclose(a, b, 0, op.tolerance),
    "Argmax": lambda op, x: x.argmax(op.axis),
    "Argmin": lambda op, x: x.argmin(op.axis),
    "ArgMaxWithValue": lambda op, x: x.max(op.axis, op.keep_dims)[::-1],
    "ArgMinWithValue": lambda op, x: x.min(op.axis, op.keep_dims)[::-1],
    "BatchMatMul": lambda op, a, b: (
        (a.mT if op.transpose_a else a) @ (b.mT if op.transpose_b else b)
    ),
    "BCEWithLogitsLoss": with_logits,
    "BinaryCrossEntropy": binary_cross_entropy,
    "Cdist": lambda op, x, y: torch.cdist(x, y, op.p),
    "Conv2DTranspose": conv_transpose,
    "CumProd": _scan(torch.cumprod, 1),
    "CumSum": _scan(torch.cumsum, 0),
    "DropoutDoMask": lambda op, x, mask, keep: torch.ops.aten.native_dropout_backward(
        x, mask, 1 / keep.item()
    ),
    "Elu": lambda op, x: F.elu(x, op.alpha),
    "FastGeLU": lambda op, x: F.silu(1.702 * x) / 1.702,
    "FloorDiv": lambda op, a, b: torch.div(a, b, rounding_mode="floor"),
    "GeLU": lambda op, x: F.gelu(x, approximate="tanh"),
    "HShrink": lambda op, x: F.hardshrink(x, op.lambd),
    # The gradient of hardsigmoid itself rounds 1/6 to float32.
    "HSigmoid": lambda op, x: F.relu6(x + 3) / 6,
    "KLDivLoss": kl_div,
    "L2Loss": lambda op, x: x.square().sum() / 2,
    "L2Normalize": lambda op, x: F.normalize(x, dim=op.axis, eps=op.epsilon**0.5),
    "LogSoftmax": _along_axes(torch.log_softmax),
    "NLLLoss": lambda op, x, labels, weight: F.nll_loss(
        x, labels.long(), weight.detach(), reduction=op.reduction
    ),
    "ReduceAll": _reduction(torch.all),
    "ReduceAny": _reduction(torch.any),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(torch.prod),
    "ReLUV2": lambda op, x: (x.relu(), x > 0),
    "ResizeBilinear": bilinear,
    "ResizeNearestNeighbor": nearest,
    "SigmoidCrossEntropyWithLogits": lambda op, x, y: F.binary_cross_entropy_with_logits(
        *torch.broadcast_tensors(x, y.detach()), reduction="none"
    ),
    "SmoothL1Loss": lambda op, x, y: F.smooth_l1_loss(
        *torch.broadcast_tensors(x, y), reduction="none", beta=op.beta
    ),
    "SoftMarginLoss": lambda op, x, y: F.soft_margin_loss(x, y.detach(), reduction=op.reduction),
    "Softmax": _along_axes(torch.softmax),
    "SoftShrink": lambda op, x: F.softshrink(x, op.lambd),
    "SquaredDifference": lambda op, a, b: (a - b).square(),
    "SquareSumAll": lambda op, x, y: (x.square().sum(), y.square().sum()),
    "TensorDot": lambda op, a, b: torch.tensordot(a, b, [list(axes) for axes in op.axes]),
    "TruncateDiv": lambda op, a, b: torch.div(a, b, rounding_mode="trunc"),
    "Dropout": dropout,
    # Nothing but random numbers, and PyTorch's generators give others.
    "DropoutGenMask": None,
    "UniformReal": None,
}
