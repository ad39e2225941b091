"""A rank's side of the check: it records each step, and changes nothing."""

from __future__ import annotations

import itertools
import numbers
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from simparallel.host.types import Array
from simparallel.ranks import posts
from simparallel.torch import flights, stepping
from simparallel.torch.declarations import Declared
from simparallel.torch.twin import batches, chance, normalising, records, taps, tensors
from simparallel.torch.twin.learners import Learners
from simparallel.torch.twin.outputs import Outputs
from simparallel.torch.twin.records import Digest, Given, Held, Introduction, Record

# These choose an implementation, and no result.
_NO_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
# A few rows of an input show whether the twin had it too.
_TELLING_ROWS = 4
_DATA_PARALLEL = ("/fsdp/", "/nn/parallel/", "/_composable/", "/nn/modules/_functions.py")


class _Known:
    """A tensor that has been introduced. It is `active` once it has had a gradient or changed."""

    def __init__(self, tensor: Tensor, introduction: Introduction) -> None:
        self.tensor, self.key, self.shape = tensor, introduction.key, introduction.shape
        self.trained, self.latest, self.active = introduction.trained, introduction.value, False


class Recorder(taps.Side):
    """With `dropout`, the program's dropout is left on, and the host is told of it."""

    def __init__(self, declared: Declared, *, dropout: bool) -> None:
        self.declared, self._dropout, self._dropped = declared, dropout, False
        self._record, self._arrays = Record(), dict[Digest, Array]()
        self._known: dict[int, _Known] = {}
        self._outputs: Outputs | None = Outputs()
        self._habits: set[str] = set()
        # The first optimizer to step, and whether the present step has reduced anything.
        self._leader: Any = None
        self._reduces = False
        self._early_draws: list[tuple[int, weakref.ref[Tensor]]] = []
        self._watch, self._in_forward = chance.Watch(), False
        self._learners = Learners()
        flights.watchers.append(self._see_call)

    def _keep(self, array: Array, *, copy: bool = True) -> Digest:
        digest = tensors.digest(array)
        if digest not in self._arrays:
            self._arrays[digest] = tensors.as_bytes(array.copy() if copy else array)
        return digest

    def _give(self, key: tuple[Any, ...], item: Any, detail: Any, stream: Any) -> None:
        with taps.closed():
            digest = batches.digest(item)
            if digest not in self._arrays:
                self._arrays[digest] = np.frombuffer(pickle.dumps(batches.compact(item)), np.uint8)
        self._record.given.append(Given(key, digest, detail, stream))

    def batch(
        self, key: tuple[Any, ...], load: Callable[[], Any], dim: int, share: taps.Share
    ) -> Any:
        try:
            batch = load()
        except StopIteration:
            self._record.given.append(Given(key, None))
            raise
        self._give(key, batch, share.total, share.number)
        self._watch.mark()
        return batch

    def length(self, key: tuple[Any, ...], own: int) -> int:
        self._record.given.append(Given(key, None, own))
        return own

    def before_draw(self) -> None:
        if self._watch.has_moved():
            self._habits.add(records.DRAWS if self._in_forward else records.CHANCE)

    def made_generator(self) -> None:
        self._habits.add(records.CHANCE)

    def idles(self) -> None:
        self._habits.add(records.IDLES)
        with taps.closed():
            self._send()

    def draw(self, key: tuple[Any, ...], own: Tensor, generator: Any) -> Tensor:
        """The detail says whether it is data. Before training, only its later fate can tell."""
        if not stepping.optimizers:
            self._early_draws.append((len(self._record.given), weakref.ref(own)))
        is_data = bool(stepping.optimizers) and not _is_constructing()
        self._give(key, own, is_data, chance.stream_of(own, generator))
        if stepping.optimizers or self._in_forward:
            self._watch.mark()
        return own

    def _settle_early_draws(self) -> None:
        """One that is still there, unchanged and no parameter, was data."""
        stores = {
            tensors.local(x.tensor).untyped_storage().data_ptr() for x in self._known.values()
        }
        for index, reference in self._early_draws:
            given, tensor = self._record.given[index], reference()
            if tensor is not None and tensor.untyped_storage().data_ptr() not in stores:
                self._record.given[index] = given._replace(
                    detail=tensors.has_memory(tensor) and batches.digest(tensor) == given.digest
                )
        self._early_draws = []

    def batch_norm(self, x: Tensor, normalise: Callable[..., Tensor]) -> Tensor:
        with taps.closed():
            self._record.given.append(Given(("batch_norm",), None, normalising.fingerprints(x)))
        return normalise(x, True)

    def overflowed(self, own: bool) -> bool:
        self._record.given.append(Given(("overflow",), None, own))
        return own

    def clipped(self, norm: float, limit: float) -> None:
        self._record.given.append(Given(("clip",), None, (norm, limit)))

    def allow_dropout(self, x: Tensor) -> bool:
        if self._dropout and not self._dropped:
            self._dropped = True
            with taps.closed():
                self._ask(records.Drops(chance.state(), tensors.digest(tensors.view(x))))
        return self._dropout

    def _see_call(self, post: posts.Post) -> None:
        kind = post.request.kind
        if kind in posts.MESSAGES:
            self._habits |= {records.MESSAGES, records.MODEL_PARALLEL}
        elif stepping.is_updating():
            self._reduces = self._reduces or kind in ("all_reduce", "reduce_scatter", "reduce")
        elif kind == "all_to_all" or stepping.depth:
            path = flights.caller().f_code.co_filename
            if not any(part in path for part in _DATA_PARALLEL):
                self._habits.add(records.MODEL_PARALLEL)

    def before_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        x = tensors.first_tensor([args, kwargs])
        if torch.is_grad_enabled():
            with taps.closed():
                self.before_draw()
                self._watch.mark()
                self._in_forward = True
                if x is not None and x.grad_fn is None and tensors.has_memory(x):
                    self._record.inputs.append(batches.describe(x, _TELLING_ROWS))

    def after_module(self, module: torch.nn.Module, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._learners.watch(module)
        if not stepping.depth:
            self.before_draw()
            self._watch.mark()
            self._in_forward = False
        if self._outputs and stepping.optimizers:
            with taps.closed():
                self._outputs.add(module, output)

    def before_update(self, optimizer: Any) -> None:
        with taps.closed():
            if not all(map(self._is_trained, tensors.parameters_of(optimizer))):
                self._introduce(optimizer)
            self._leader = self._leader or weakref.ref(optimizer)
            if self._leader() in (optimizer, None):
                self._record.others = self._values(trained=False)
            for group in optimizer.param_groups:
                options = {x: _plain(group[x]) for x in group.keys() - _NO_OPTIONS}
                self._record.trained += [self._hold(x, options) for x in group["params"]]
        self._reduces = False
        if chance.others_have_drawn():
            self._habits.add(records.CHANCE)

    def _is_trained(self, tensor: Tensor) -> bool:
        """One that joins an optimizer later is introduced again."""
        return id(tensor) in self._known and self._known[id(tensor)].trained

    def _hold(self, tensor: Tensor, options: dict[str, Any]) -> Held:
        known, grad = self._known[id(tensor)], tensors.gradient(tensor)
        held = Held(known.key, self._value(known), options=options)
        if grad is None:
            return held
        known.active, values = True, tensors.view(grad)
        return held._replace(gradient=self._keep(values), gradient_dtype=values.dtype)

    def _value(self, known: _Known, *, copy: bool = True) -> Digest:
        digest = self._keep(tensors.view(known.tensor), copy=copy)
        known.latest, known.active = digest, known.active or digest != known.latest
        return digest

    def after_update(self, optimizer: Any) -> None:
        with taps.closed():
            updated = []
            for tensor, held in zip(tensors.parameters_of(optimizer), self._record.trained):
                after = self._value(self._known[id(tensor)], copy=False)
                held = held._replace(after=after, reduces=self._reduces)
                if (
                    held.reduces
                    and held.gradient
                    and (grad := tensors.gradient(tensor)) is not None
                ):
                    held = held._replace(reduced=self._keep(tensors.view(grad)))
                updated.append(held)
            self._record.trained = updated
            self._send()

    def _values(self, *, trained: bool) -> list[Held]:
        """Of the tensors in use, those that are in no optimizer, or with `trained` all.

        A copy that takes no gradient, such as a moving average, need not follow the optimizer.
        """
        found = []
        for known in self._known.values():
            tensor = known.tensor
            if not known.trained and not self._learners.has_learnt(tensor):
                continue
            if (known.trained and not trained) or not tensors.has_memory(tensor):
                continue
            if tensor.requires_grad and tensors.view(tensor).shape == known.shape:
                held = Held(known.key, self._value(known))
                known.active = known.active or tensor.grad is not None
                found += [held] if known.active else []
        return found

    def _introduce(self, stepping_now: Any) -> None:
        optimizers = {**stepping.optimizers, stepping_now: stepping.optimizers.get(stepping_now)}
        trained = {
            id(x): (x, site) for one, site in optimizers.items() for x in tensors.parameters_of(one)
        }
        roots = tensors.roots(tensor for tensor, _ in trained.values())
        named, variables = tensors.module_parameters(roots), tensors.variables()
        everything = {key: tensor for key, (_, tensor) in named.items()}
        everything |= {key: tensor for key, (tensor, _) in trained.items()}
        for key, tensor in everything.items():
            if key in self._known and (self._known[key].trained or key not in trained):
                continue
            if key in trained or (
                tensors.has_memory(tensor) and tensors.local(tensor).is_floating_point()
            ):
                name = named[key][0] if key in named else variables.get(key, "")
                self._add(tensor, name, trained[key][1] if key in trained else None, key in trained)
        self._settle_early_draws()
        if self._outputs:
            self._record.outputs, self._outputs = self._outputs.by_name(roots), None

    def _add(self, tensor: Tensor, name: str, origin: Any, trained: bool) -> None:
        values = tensors.view(tensor)
        uniform = values.size and bool((values == values.flat[0]).all())
        new = Introduction(
            key=next(_keys),
            name=name,
            shape=values.shape,
            dtype=values.dtype,
            value=self._keep(values),
            trained=trained,
            frozen=not tensor.requires_grad,
            constant=float(values.flat[0]) if uniform else None,
            origin=origin,
        )
        if isinstance(tensor, DTensor):
            places = tensors.indices(tensor)
            new = new._replace(
                whole=tensors.whole_shape(tensor),
                mesh=tuple(tensor.device_mesh.mesh.flatten().tolist()),
                indices=None if places is None else self._keep(places, copy=False),
            )
        self._known[id(tensor)] = _Known(tensor, new)
        self._record.introductions.append(new)

    def finish(self) -> None:
        with taps.closed():
            self._record.trained, self._record.last = [], True
            self._record.others = self._values(trained=True)
            self._send()

    def _send(self) -> None:
        record, arrays = self._record, self._arrays
        self._record, self._arrays = Record(), {}
        record.habits |= self._habits
        wanted = self._ask(records.Offer(record.digests()))
        self._ask(records.Put(record, {digest: arrays[digest] for digest in wanted}))

    def _ask(self, question: Any) -> Any:
        return flights.link().ask(records.SERVICE, question, "waiting for the twin")


_keys = itertools.count()


def _is_constructing() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "__init__":
        frame = frame.f_back
    return frame is not None


def _plain(option: Any) -> Any:
    """An option as numbers, or None if it is no number."""
    if isinstance(option, Tensor) and option.numel() == 1:
        return option.item()
    if isinstance(option, list | tuple):
        parts = tuple(map(_plain, option))
        return None if None in parts else parts
    return option if isinstance(option, numbers.Number) else None
