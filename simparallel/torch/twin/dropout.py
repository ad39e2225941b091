"""Finds each call that applies dropout, and can turn it off."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from simparallel.torch import mode

_LAYERS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_KERNELS = "dropout dropout_ alpha_dropout feature_dropout feature_alpha_dropout native_dropout"
# A function's probability, and its switch for training: each by position and by name.
_ARGUMENTS: dict[Any, tuple[tuple[int, str], tuple[int, str] | None]] = {
    **{getattr(functional, name): ((1, "p"), (2, "training")) for name in _LAYERS.split()},
    **{getattr(torch, name): ((1, "p"), (2, "train")) for name in _KERNELS.split()},
    functional.scaled_dot_product_attention: ((4, "dropout_p"), None),
    functional.multi_head_attention_forward: ((10, "dropout_p"), (13, "training")),
}
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def install(allow: Callable[[Tensor], bool]) -> None:
    """`allow(input)` is asked before dropout is applied, and says whether it may be."""
    for function in (*_ARGUMENTS, *_RECURRENT):
        mode.HANDLERS[function] = partial(_handle, allow)


def _handle(
    allow: Callable[[Tensor], bool],
    function: Any,
    _: FrameType,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    def read(place: tuple[int, str] | None, default: Any) -> Any:
        if place is None:
            return default
        return args[place[0]] if place[0] < len(args) else kwargs.get(place[1], default)

    if function in _ARGUMENTS:
        chance, switch = _ARGUMENTS[function]
    else:  # a packed sequence has one more argument before these
        at = 5 if isinstance(args[3], bool) else 6
        chance, switch = (at, "dropout"), (at + 1, "train")
    first = args[0] if args else next(iter(kwargs.values()))
    if read(chance, 0) and read(switch, True) and not allow(first):
        if chance[0] < len(args):
            args = (*args[: chance[0]], 0.0, *args[chance[0] + 1 :])
        else:
            kwargs = kwargs | {chance[1]: 0.0}
    return mode.compute(function, args, kwargs)
