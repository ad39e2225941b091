"""MindSpore 2's functions in `ops`: those of `mint`, under their own names for the arguments."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from typing import Any

from simparallel.dtypes import INT32, INT64
from simparallel.frontend import ops
from simparallel.frontend.mindspore2 import functional, fused, mint, primitives
from simparallel.tracing.tensor import Tensor

# The functions that are as in `mint` or in its `nn.functional`.
_ALIKE = """
    arange bmm clamp clip div divide eq eye flip floor_divide fmod full full_like isclose isinf
    isnan lerp log2 log10 logical_xor logsumexp lt masked_fill maximum minimum mm
    nan_to_num ne negative ones_like outer reciprocal remainder roll round sign sum swapaxes tile
    tril triu trunc unbind unsqueeze where xlogy zeros_like argmax broadcast_to
    binary_cross_entropy cross_entropy embedding gelu hardsigmoid hardswish l1_loss layer_norm
    logsigmoid mish mse_loss nll_loss relu6 selu silu softplus
"""
# The others: a function of `mint` or its `nn.functional`, with the parameters that it has here.
# "axis:dim=0" is a parameter `axis`, whose default is 0, and which is passed on as `dim`.
_RENAMED = {
    "addcmul": "addcmul input tensor1 tensor2 value=1",
    "all": "all input axis:dim=None keep_dims:keepdim=False",
    "amax": "amax input axis:dim=None keepdims:keepdim=False",
    "amin": "amin input axis:dim=None keepdims:keepdim=False",
    "any": "any input axis:dim=None keep_dims:keepdim=False",
    "binary_cross_entropy_with_logits": "binary_cross_entropy_with_logits input target "
    "weight=None pos_weight=None reduction='mean'",
    "cat": "cat tensors axis:dim=0",
    "chunk": "chunk input chunks axis:dim=0",
    "multiply": "mul input other",
    "concat": "cat tensors axis:dim=0",
    "dense": "linear input weight bias=None",
    "dropout": "dropout input p=0.5 training=True",
    "elu": "elu input_x:input alpha=1.0",
    "gather_elements": "gather input dim index",
    "index_select": "index_select input axis:dim index",
    "leaky_relu": "leaky_relu input alpha:negative_slope=0.2",
    "log_softmax": "log_softmax logits:input axis:dim=-1",
    "mean": "mean x:input axis:dim=None keep_dims:keepdim=False",
    "narrow": "narrow input axis:dim start length",
    "ones": "ones shape:size dtype=None",
    "pad": "pad input_x:input padding:pad mode='constant' value=None",
    "permute": "permute input axis:dims",
    "repeat_interleave": "repeat_interleave input repeats axis:dim=None",
    "smooth_l1_loss": "smooth_l1_loss input target beta=1.0 reduction='none'",
    "softmax": "softmax input axis:dim=-1 dtype=None",
    "split": "split tensor split_size_or_sections axis:dim=0",
    "stack": "stack tensors axis:dim=0",
    "std": "std input axis:dim=None ddof:correction=0 keepdims:keepdim=False",
    "unstack": "unbind input_x:input axis:dim=0",
    "var": "var input axis:dim=None ddof:correction=0 keepdims:keepdim=False",
    "zeros": "zeros size dtype=None",
}


def _source(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(mint if name in mint.__all__ else functional, name)
    return function


def _renamed(name: str, description: str) -> Callable[..., Any]:
    target, *words = description.split()
    parameters, passed_as = [], {}
    for word in words:
        names, _, text = word.partition("=")
        ours, _, theirs = names.partition(":")
        passed_as[ours] = theirs or ours
        default = ast.literal_eval(text) if text else inspect.Parameter.empty
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(inspect.Parameter(ours, kind, default=default))
    signature = inspect.Signature(parameters)

    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"ops.{name}{signature} cannot take this call: {error}.") from None
        bound.apply_defaults()
        return _source(target)(**{passed_as[key]: x for key, x in bound.arguments.items()})

    function.__name__ = name
    return function


def _with_position(kind: Any, whole: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(input: Any, axis: int | None = None, keepdims: bool = False) -> Any:
        """The values and their indices. Without an axis the index is 0, as in MindSpore."""
        if axis is None:
            return whole(input), Tensor(0, INT64)
        return kind(axis, keepdims)(input)[::-1]

    return extreme


def _argmin(input: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    return mint.argmin(input, axis, keepdims).astype(INT32)


def _prod(input: Any, axis: Any = None, keep_dims: bool = False, dtype: Any = None) -> Any:
    return mint.prod(input, axis, keep_dims, dtype=dtype)


def _cumsum(x: Any, axis: int, dtype: Any = None) -> Any:
    return mint.cumsum(x, axis, x.dtype if dtype is None else dtype)


def _flatten(input: Any, order: str = "C", *, start_dim: int = 1, end_dim: int = -1) -> Any:
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}.")
    x = input.T if order == "F" else input
    return x.reshape(-1) if x.ndim < 2 else mint.flatten(x, start_dim, end_dim)


def _squeeze(input: Any, axis: Any = None) -> Any:
    return ops.Squeeze(() if axis is None else axis)(input)


def _gather(input_params: Any, input_indices: Any, axis: int, batch_dims: int = 0) -> Any:
    return primitives.Gather(batch_dims)(input_params, input_indices, axis)


def _one_hot(
    indices: Any, depth: int, on_value: Any = 1, off_value: Any = 0, axis: int = -1
) -> Any:
    levels = [x if isinstance(x, Tensor) else Tensor(x) for x in (on_value, off_value)]
    return ops.OneHot(axis)(indices, depth, *levels)


def _topk(input: Any, k: int, dim: Any = None, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = mint.topk(input, k, -1 if dim is None else dim, largest)
    return values, indices.astype(INT32)


def _sort(input_x: Any, axis: int = -1, descending: bool = False) -> Any:
    return ops.Sort(axis, descending)(input_x)


def _argsort(input: Any, axis: int = -1, descending: bool = False) -> Any:
    return _sort(input, axis, descending)[1]


def _rms_norm(x: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    return ops.RmsNorm(epsilon)(x, gamma)


def _swiglu(input: Any, dim: int = -1) -> Any:
    return ops.Swiglu()(input, dim)


def _rotary_position_embedding(x: Any, cos: Any, sin: Any, mode: int = 0) -> Any:
    return ops.RotaryPositionEmbedding()(x, cos, sin, mode)


def _flash_attention_score(
    query: Any, key: Any, value: Any, head_num: int, *, scalar_value: float = 1.0, **options: Any
) -> Any:
    tensors = {name: options.pop(name, None) for name in fused.OPTIONAL_INPUTS}
    attend = fused.FlashAttentionScore(head_num, scale_value=scalar_value, **options)
    return attend(query, key, value, **tensors)[-1]


_WRITTEN = (
    *(_argmin, _argsort, _cumsum, _flash_attention_score, _flatten, _gather, _one_hot, _prod),
    *(_rms_norm, _rotary_position_embedding, _sort, _squeeze, _swiglu, _topk),
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _source(name) for name in _ALIKE.split()},
    **{name: _renamed(name, description) for name, description in _RENAMED.items()},
    **{function.__name__[1:]: function for function in _WRITTEN},  # type: ignore[attr-defined]
    "max": _with_position(primitives.ArgMaxWithValue, mint.amax),
    "min": _with_position(primitives.ArgMinWithValue, mint.amin),
}
__all__ = list(_FUNCTIONS)


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS:
        raise AttributeError(name)
    return _FUNCTIONS[name]
