"""Checkpoints in MindSpore's own files: of whole parameters, or of one rank's slices."""

from __future__ import annotations

import os
import re
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from simparallel.arguments import at_least, one_of
from simparallel.dtypes import is_float
from simparallel.errors import Unsupported
from simparallel.frontend import launched
from simparallel.frontend.callback import Callback, RunContext
from simparallel.frontend.cell import Cell
from simparallel.frontend.mindspore2 import ckpt, saved_state
from simparallel.frontend.mindspore2.slices import PROCESSES, Slices
from simparallel.host import tensor_files
from simparallel.host.files import write_atomically
from simparallel.host.types import Array
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor

_NAMES = "CheckpointConfig ModelCheckpoint load_checkpoint load_param_into_net save_checkpoint"
__all__ = _NAMES.split()

_FORMATS = ("ckpt", "safetensors")
# The options of MindSpore's that are taken only at their defaults.
_OF_SAVING = {
    "enc_key": None,
    "enc_mode": "AES-GCM",
    "crc_check": False,
    "remove_redundancy": False,
}
_OF_LOADING = {
    "filter_prefix": None,
    "specify_prefix": None,
    "dec_key": None,
    "dec_mode": "AES-GCM",
    "crc_check": False,
    "remove_redundancy": False,
}
_OF_CONFIG = _OF_SAVING | {
    "save_checkpoint_seconds": 0,
    "keep_checkpoint_per_n_minutes": 0,
    "append_info": None,
    "exception_save": False,
}


def _require_defaults(taker: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in defaults:
            raise TypeError(f"{taker} has no argument {name!r}.")
        if value != defaults[name]:
            raise Unsupported(f"{taker} supports only {name}={defaults[name]!r}.")


def _require_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}.")


def _require_async(async_save: Any) -> None:
    """Whichever it is, the file is complete when the call returns."""
    if not isinstance(async_save, bool):
        one_of("async_save", async_save, ("process", "thread"))


def _path(name: Any, format: str) -> Path:
    one_of("format", format, _FORMATS)
    text = os.fspath(name)
    return Path(text if text.endswith(f".{format}") else f"{text}.{format}")


def save_checkpoint(
    save_obj: Any,
    ckpt_file_name: Any,
    integrated_save: bool = True,
    async_save: bool | str = False,
    append_dict: Mapping[str, Any] | None = None,
    *,
    choice_func: Callable[[str], bool] | None = None,
    format: str = "ckpt",
    **others: Any,
) -> None:
    """Write a cell, a dict of tensors by name, or a list of {"name": ..., "data": ...}.

    With `integrated_save=False`, a rank writes only what it holds of each Parameter.
    """
    _require_defaults("save_checkpoint", others, _OF_SAVING)
    _require_flags(integrated_save=integrated_save)
    _require_async(async_save)
    path, state = _path(ckpt_file_name, format), _by_name(save_obj)
    if not integrated_save:
        slices = Slices([x for x in state.values() if isinstance(x, Parameter)])
        slices.require_savable()
        slices.claim(path)
        state = {
            name: slices.cut(x, x.asnumpy()) if isinstance(x, Parameter) else x
            for name, x in state.items()
            if slices.holds(x)
        }
    if isinstance(save_obj, Cell):
        state = saved_state.to_save(save_obj, state)
    chosen = {name: x for name, x in state.items() if choice_func is None or choice_func(name)}
    arrays: dict[str, Any] = {
        name: x if isinstance(x, str) else Tensor(x).asnumpy()
        for name, x in {**chosen, **(append_dict or {})}.items()
    }
    if format == "ckpt":
        write_atomically(path, ckpt.encode(arrays))
    elif texts := [name for name, x in arrays.items() if isinstance(x, str)]:
        raise Unsupported(f"{texts[0]!r} is a string, which needs format='ckpt'.")
    else:
        tensor_files.write(path, arrays)


def _by_name(save_obj: Any) -> dict[str, Any]:
    if isinstance(save_obj, Cell):
        return save_obj.parameters_dict()
    if isinstance(save_obj, Mapping):
        return dict(save_obj)
    return dict(
        (x.name, x) if isinstance(x, Parameter) else (x["name"], x["data"]) for x in save_obj
    )


def load_checkpoint(
    ckpt_file_name: Any,
    net: Cell | None = None,
    strict_load: bool = False,
    *,
    choice_func: Callable[[str], bool] | None = None,
    format: str = "ckpt",
    **others: Any,
) -> dict[str, Any]:
    """The Parameters of a file by name. They are also loaded into `net`, if there is one."""
    _require_defaults("load_checkpoint", others, _OF_LOADING)
    path = _path(ckpt_file_name, format)
    if not path.is_file():
        raise ValueError(f"There is no checkpoint at {path}.")
    if format == "ckpt":
        try:
            arrays = ckpt.decode(path.read_bytes())
        except (ValueError, IndexError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or no checkpoint: {error!r}.") from None
    else:
        with tensor_files.opened(path) as file:
            arrays = {name: file.read(name) for name in sorted(file.names)}
    found = {
        name: x if isinstance(x, str) else Parameter(Tensor(x), name)
        for name, x in arrays.items()
        if choice_func is None or choice_func(name)
    }
    if not found:
        raise ValueError(f"{path} has no parameter to load.")
    if net is not None:
        load_param_into_net(net, found, strict_load)
    return found


def load_param_into_net(
    net: Cell,
    parameter_dict: Mapping[str, Any],
    strict_load: bool = False,
    remove_redundancy: bool = False,
) -> tuple[list[str], list[str]]:
    """The names that the network had and was not given, and those that it was given and lacks.

    A value is whole, or this rank's slice. Unless it is strict, a name may have a prefix that the
    network's has not, and a number may have another width.
    """
    _require_flags(strict_load=strict_load)
    if remove_redundancy:
        raise Unsupported("load_param_into_net supports only remove_redundancy=False.")
    parameters, given = net.parameters_dict(), saved_state.to_load(net, parameter_dict)
    slices = Slices(parameters.values())
    sources = {name: name for name in parameters if name in given}
    missing = [
        name
        for name, x in parameters.items()
        if name not in given and slices.holds(x) and not name.startswith("accu_grads")
    ]
    spare = [key for key in given if key not in parameters]
    if not strict_load:
        sources |= _prefixed(missing, spare)
    arrays = {  # first, so that a refusal changes nothing
        name: _fitting(parameters[name], given[key], slices, strict=strict_load)
        for name, key in sources.items()
    }
    for name, array in slices.joined(arrays).items():
        parameters[name].set_data(array)
    if missing := [name for name in missing if name not in sources]:
        warnings.warn(f"The checkpoint lacks {missing}, which keep their values.", stacklevel=2)
    return missing, spare


def _prefixed(names: list[str], keys: list[str]) -> dict[str, str]:
    """For names that are no keys, their keys. The first prefix that fits one is tried on all."""
    found, known = dict[str, str](), set(keys)
    for name in names:
        fitting = [] if name in found else [key for key in keys if key.endswith(name)]
        # "accum.net.w" is an optimizer's state for "net.w", and may come first in a file.
        if key := next((x for x in fitting if x.partition(".")[2] not in fitting), None):
            prefix = key.removesuffix(name)
            found = {x: prefix + x for x in names if prefix + x in known} | found
    return found


def _fitting(ours: Parameter, theirs: Tensor, slices: Slices, *, strict: bool) -> Array:
    """A checkpoint's values, in the dtype of a parameter, and in its shape or its slice's."""
    problem = f"The network has {ours!r}, but the checkpoint has {theirs!r}."
    dtypes = ours.dtype, theirs.dtype
    alike = all(map(is_float, dtypes)) or all(x.kind == "i" for x in dtypes)
    if ours.dtype != theirs.dtype and (strict or not alike):
        raise RuntimeError(problem)
    array = theirs.asnumpy().astype(ours.dtype, copy=False)
    if ours.size == theirs.size == 1:
        return array.reshape(ours.shape)
    if theirs.shape in (ours.shape, slices.shape(ours)):
        return array
    if slices.shape(ours) != ours.shape:
        problem += f" This rank's slice has the shape {slices.shape(ours)}."
    elif theirs.ndim == ours.ndim and 0 < theirs.size < ours.size:
        problem += " A rank's slices fit only a cell that has been compiled or trained."
        problem += "" if launched.rank else f" {PROCESSES}"
    raise RuntimeError(problem)


class CheckpointConfig:
    """How often ModelCheckpoint saves, what, and how many of its files it keeps."""

    def __init__(
        self,
        save_checkpoint_steps: int = 1,
        *,
        keep_checkpoint_max: int = 5,
        integrated_save: bool = True,
        async_save: bool | str = False,
        saved_network: Cell | None = None,
        format: str = "ckpt",
        **others: Any,
    ) -> None:
        _require_defaults("CheckpointConfig", others, _OF_CONFIG)
        at_least("save_checkpoint_steps", save_checkpoint_steps, 1)
        at_least("keep_checkpoint_max", keep_checkpoint_max, 1)
        _require_flags(integrated_save=integrated_save)
        _require_async(async_save)
        one_of("format", format, _FORMATS)
        self.save_checkpoint_steps = save_checkpoint_steps
        self.keep_checkpoint_max, self.saved_network = keep_checkpoint_max, saved_network
        self.integrated_save, self.async_save, self.format = integrated_save, async_save, format


class ModelCheckpoint(Callback):
    """Saves "prefix-epoch_step" now and then, and at the end. It replaces no earlier run's."""

    _observes = True

    def __init__(
        self, prefix: str = "CKP", directory: Any = None, config: CheckpointConfig | None = None
    ) -> None:
        if callable(prefix) or callable(directory):
            raise Unsupported("ModelCheckpoint takes no function as its prefix or directory.")
        if not isinstance(prefix, str) or "/" in prefix:
            raise ValueError(f"prefix must be a string without '/', not {prefix!r}.")
        self._folder, self._config = Path(directory or ".").resolve(), config or CheckpointConfig()
        self._folder.mkdir(parents=True, exist_ok=True)
        earlier = re.compile(rf"{re.escape(prefix)}(?:_(\d+))?-.*\.(?:ckpt|safetensors)")
        runs = [
            int(x[1] or 0) for name in os.listdir(self._folder) if (x := earlier.fullmatch(name))
        ]
        self._prefix = f"{prefix}_{max(runs) + 1}" if runs else prefix
        self._files, self._saved_step = deque[Path](), 0

    @property
    def latest_ckpt_file_name(self) -> str:
        """The path of the last file, or an empty string."""
        return str(self._files[-1]) if self._files else ""

    def step_end(self, run_context: RunContext) -> None:
        state, config = run_context.original_args(), self._config
        if state.cur_step_num % config.save_checkpoint_steps == 0:
            self.end(run_context)
        elif state.mode == "train" and state.cur_step_num == 1 and not config.integrated_save:
            # A refusal should not wait for the first file.
            Slices(self._network(state).get_parameters()).require_savable()

    def _network(self, state: Any) -> Cell:
        chosen = self._config.saved_network
        return state.train_network if chosen is None else chosen

    def end(self, run_context: RunContext) -> None:
        state, config = run_context.original_args(), self._config
        if state.mode != "train" or state.cur_step_num == self._saved_step:
            return
        step = (state.cur_step_num - 1) % state.batch_num + 1
        path = self._folder / f"{self._prefix}-{state.cur_epoch_num}_{step}.{config.format}"
        save_checkpoint(self._network(state), path, config.integrated_save, format=config.format)
        self._saved_step = state.cur_step_num
        if path not in self._files:
            self._files.append(path)
        if len(self._files) > config.keep_checkpoint_max:
            self._files.popleft().unlink(missing_ok=True)
