"""The places where a program takes in data or settles a number. Ranks record, the twin replays."""

from __future__ import annotations

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn import functional
from torch.nn.utils import clip_grad
from torch.utils.data import dataloader

from simparallel.ranks.forked import link as links
from simparallel.ranks.forked.frames import user_sites
from simparallel.torch import mode, stepping
from simparallel.torch.cuda import moving
from simparallel.torch.declarations import Declaration, Declared
from simparallel.torch.patching import is_torchs, replace, wrap
from simparallel.torch.twin import binding, dropout, tensors

_DRAWS = "rand randn randint normal bernoulli rand_like randn_like randint_like"


class Share(NamedTuple):
    """A sampler gives this rank the part `number` of `total`. Without one, both are 0."""

    number: int = 0
    total: int = 0


class Side(stepping.Follower, ABC):
    """A rank's end of the taps, or the twin's. A `key` names one place in the program."""

    declared: Declared

    @abstractmethod
    def batch(
        self, key: tuple[Any, ...], load: Callable[[], Any], dim: int, share: Share
    ) -> Any: ...

    @abstractmethod
    def length(self, key: tuple[Any, ...], own: int) -> int: ...

    @abstractmethod
    def draw(self, key: tuple[Any, ...], own: Tensor, generator: Any) -> Tensor: ...

    @abstractmethod
    def batch_norm(self, x: Tensor, normalise: Callable[..., Tensor]) -> Tensor:
        """`normalise(rows, tracked)` applies the layer, and if `tracked` moves its statistics."""

    @abstractmethod
    def overflowed(self, own: bool) -> bool: ...

    @abstractmethod
    def clipped(self, norm: float, limit: float) -> None: ...

    def allow_dropout(self, x: Tensor) -> bool:
        return False

    def before_draw(self) -> None:
        pass

    def made_generator(self) -> None:
        """The script has made a NumPy generator, whose draws cannot be followed."""

    def idles(self) -> None:
        """Other ranks take a step for which this one has no batch."""


# Whether the taps are closed: in our own code, and while a batch is made.
_closed = False


@contextmanager
def closed() -> Iterator[None]:
    """Our own use of torch, which no mode, no tap and no autograd must see."""
    with _untapped(), torch._C.DisableTorchFunction(), torch.no_grad(), np.errstate(all="ignore"):
        yield


@contextmanager
def _untapped() -> Iterator[None]:
    global _closed
    before, _closed = _closed, True
    try:
        yield
    finally:
        _closed = before


def _is_open() -> bool:
    return not _closed and links.current is not None


def install(side: Side) -> None:
    torch.compiler.set_stance("force_eager")  # the taps see nothing inside a compiled graph
    _tap_loaders(side)
    _tap_scaling(side)
    _tap_habits(side)
    _tap_distributions(side)
    dropout.install(lambda x: not _is_open() or side.allow_dropout(x))
    for function in (*[getattr(torch, name) for name in _DRAWS.split()], Tensor.bernoulli_):
        mode.HANDLERS[function] = partial(_draw, side)
    mode.HANDLERS[functional.batch_norm] = partial(_batch_norm, side)
    wrappers = {
        x.subject: partial(_declared_batch, side, x) for x in side.declared.of_kind("batch")
    }
    wrappers |= {x.subject: _DeclaredStep(side, x) for x in side.declared.of_kind("step")}  # type: ignore[misc]
    binding.bind(wrappers)  # type: ignore[arg-type]


def _load(side: Side, key: tuple[Any, ...], load: Callable[[], Any], dim: int, share: Share) -> Any:
    def untapped() -> Any:
        with _untapped():
            return load()

    return side.batch(key, untapped, dim, share) if _is_open() else load()


def _tap_loaders(side: Side) -> None:
    numbers = itertools.count()

    @wrap(dataloader.DataLoader, "__init__")
    def _(init: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        vars(loader)["_simparallel_key"] = user_sites(), next(numbers)
        init(loader, *args, **kwargs)

    def key_of(loader: Any) -> tuple[Any, ...]:
        return tuple(vars(loader).get("_simparallel_key", ((), 0)))

    @wrap(dataloader.DataLoader, "__len__")
    def _(length: Callable[[Any], int], loader: Any) -> int:
        own = length(loader)
        return side.length(("length", *key_of(loader)), own) if _is_open() else own

    @wrap(dataloader._BaseDataLoaderIter, "__init__")
    def _(init: Callable[..., None], iterator: Any, loader: Any) -> None:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        total = getattr(sampler, "num_replicas", 0)
        share = Share(getattr(sampler, "rank", 0), total) if total else Share()
        iterator._simparallel_tap = ("batch", *key_of(loader)), share
        init(iterator, loader)

    @wrap(dataloader._BaseDataLoaderIter, "__next__")
    def _(advance: Callable[[Any], Any], iterator: Any) -> Any:
        key, share = iterator._simparallel_tap
        return _load(side, key, partial(advance, iterator), 0, share)


def _declared_batch(
    side: Side, declaration: Declaration, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    side.declared.matched.add(str(declaration))
    key = "declared batch", declaration.subject
    return _load(side, key, partial(function, *args, **kwargs), declaration.value, Share())


class _DeclaredStep:
    """Stands for an optimizer of every parameter of every module."""

    def __init__(self, side: Side, declaration: Declaration) -> None:
        self._side, self._declaration = side, declaration
        self._groups: list[dict[str, Any]] = []
        stepping.optimizers[self] = None  # type: ignore[index]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        if not self._groups:
            found = tensors.module_parameters(tensors.roots()).values()
            self._groups = [{"params": [x for _, x in found if x.requires_grad]}]
        return self._groups

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._side.declared.matched.add(str(self._declaration))
        stepping.before_step(self, (self,), {})
        result = function(*args, **kwargs)
        stepping.after_step(self, (self,), {})
        return result


def _draw(
    side: Side, function: Any, caller: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    tapped = _is_open() and not is_torchs(caller)
    if tapped:
        side.before_draw()
    if kwargs.get("device") is not None:
        own = moving.create(function, caller, args, kwargs)
    else:
        own = mode.compute(function, args, kwargs)
    if not tapped or type(own) is not Tensor or own.is_meta:
        return own
    key = "draw", user_sites(caller), function.__name__
    return side.draw(key, own, kwargs.get("generator"))


def _batch_norm(
    side: Side, function: Any, _: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    x, *statistics = args
    layer = _calling_layer()
    if not (_is_open() and kwargs["training"]) or isinstance(layer, torch.nn.SyncBatchNorm):
        return mode.compute(function, args, kwargs)

    def normalise(rows: Tensor, tracked: bool) -> Any:
        return mode.compute(function, (rows, *(statistics if tracked else (None, None))), kwargs)

    return side.batch_norm(x, normalise) if type(x) is Tensor else normalise(x, True)


def _calling_layer() -> Any:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame and frame.f_locals.get("self")


def _tap_distributions(side: Side) -> None:
    @wrap(torch.distributions.normal, "_standard_normal")
    def _(draw: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if not _is_open():
            return draw(*args, **kwargs)
        side.before_draw()
        return side.draw(("draw", user_sites(), "normal_"), draw(*args, **kwargs), None)


def _tap_habits(side: Side) -> None:
    @wrap(np.random, "default_rng")
    def _(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _is_open():
            side.made_generator()
        return make(*args, **kwargs)

    @wrap(Join, "_get_num_nonjoined_procs")
    def _(count: Callable[[Join], int], join: Join) -> int:
        if training := count(join):
            side.idles()
        return training


def _tap_scaling(side: Side) -> None:
    @wrap(torch.amp.GradScaler, "step")
    def _(step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **more: Any) -> Any:
        optimizer._step_supports_amp_scaling = False  # so that its step sees unscaled gradients
        return step(scaler, optimizer, *args, **more)

    @wrap(torch.amp.GradScaler, "_maybe_opt_step")
    def _(step: Any, scaler: Any, optimizer: Any, state: Any, *args: Any, **more: Any) -> Any:
        flags = list(state["found_inf_per_device"].values())
        overflowed = side.overflowed(any(flag.item() for flag in flags))
        for flag in flags:
            flag.fill_(overflowed)
        return step(scaler, optimizer, state, *args, **more)

    @wrap(clip_grad, "_clip_grads_with_norm_")
    def _(
        clip: Any, parameters: Any, max_norm: float, total_norm: Any, *args: Any, **more: Any
    ) -> None:
        whole = total_norm.full_tensor() if hasattr(total_norm, "full_tensor") else total_norm
        if _is_open():
            side.clipped(float(whole), float(max_norm))
        clip(parameters, max_norm, total_norm, *args, **more)

    replace(torch.nn.utils, "clip_grads_with_norm_", clip_grad._clip_grads_with_norm_)

    @wrap(FullyShardedDataParallel, "clip_grad_norm_")
    def _(clip: Any, module: Any, max_norm: float, *args: Any, **more: Any) -> Any:
        with _untapped():  # on one rank it calls the function above
            norm = clip(module, max_norm, *args, **more)
        side.clipped(float(norm), float(max_norm))
        return norm
