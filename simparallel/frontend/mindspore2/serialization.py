"""Checkpoints in MindSpore's own files. They hold whole parameters, whatever the strategies."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from simparallel.arguments import at_least, one_of
from simparallel.dtypes import is_float
from simparallel.errors import Unsupported
from simparallel.frontend.callback import Callback, RunContext
from simparallel.frontend.cell import Cell
from simparallel.frontend.mindspore2 import ckpt, saved_state
from simparallel.host import tensor_files
from simparallel.host.files import write_atomically
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor

_NAMES = "CheckpointConfig ModelCheckpoint load_checkpoint load_param_into_net save_checkpoint"
__all__ = _NAMES.split()

_FORMATS = ("ckpt", "safetensors")


def _path(name: Any, format: str) -> Path:
    one_of("format", format, _FORMATS)
    text = os.fspath(name)
    return Path(text if text.endswith(f".{format}") else f"{text}.{format}")


def save_checkpoint(
    save_obj: Any,
    ckpt_file_name: Any,
    integrated_save: bool = True,
    async_save: bool = False,
    append_dict: Mapping[str, Any] | None = None,
    *,
    choice_func: Callable[[str], bool] | None = None,
    format: str = "ckpt",
) -> None:
    """Write a cell, a dict of tensors by name, or a list of {"name": ..., "data": ...}."""
    if isinstance(save_obj, Cell):
        save_obj = saved_state.to_save(save_obj)
    elif not isinstance(save_obj, Mapping):
        save_obj = {
            x.name if isinstance(x, Parameter) else x["name"]: (
                x if isinstance(x, Parameter) else x["data"]
            )
            for x in save_obj
        }
    chosen = {name: x for name, x in save_obj.items() if choice_func is None or choice_func(name)}
    arrays: dict[str, Any] = {
        name: x if isinstance(x, str) else Tensor(x).asnumpy()
        for name, x in {**chosen, **(append_dict or {})}.items()
    }
    path = _path(ckpt_file_name, format)
    if format == "ckpt":
        write_atomically(path, ckpt.encode(arrays))
    elif texts := [name for name, x in arrays.items() if isinstance(x, str)]:
        raise Unsupported(f"{texts[0]!r} is a string, which needs format='ckpt'.")
    else:
        tensor_files.write(path, arrays)


def load_checkpoint(
    ckpt_file_name: Any,
    net: Cell | None = None,
    strict_load: bool = False,
    *,
    choice_func: Callable[[str], bool] | None = None,
    format: str = "ckpt",
) -> dict[str, Any]:
    """The Parameters of a file by name. They are also loaded into `net`, if there is one."""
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
    net: Cell, parameter_dict: Mapping[str, Any], strict_load: bool = False
) -> tuple[list[str], list[str]]:
    """The names that the network had and was not given, and those that it was given and lacks.

    Unless it is strict, a name may have a prefix that the network's has not.
    """
    parameters, parameter_dict = net.parameters_dict(), saved_state.to_load(net, parameter_dict)
    sources = {name: name for name in parameters if name in parameter_dict}
    for name in () if strict_load else [x for x in parameters if x not in sources]:
        prefixes = [key.removesuffix(name) for key in parameter_dict if key.endswith(f".{name}")]
        if len(prefixes) == 1 and prefixes[0] + name not in sources.values():
            sources[name] = prefixes[0] + name
    for name, key in sources.items():  # first, so that a refusal changes nothing
        ours, theirs = parameters[name], parameter_dict[key]
        converts = not strict_load and is_float(ours.dtype) and is_float(theirs.dtype)
        fits = ours.shape == theirs.shape or ours.size == theirs.size == 1
        if not fits or not (ours.dtype == theirs.dtype or converts):
            raise RuntimeError(f"The network has {ours!r}, but the checkpoint has {theirs!r}.")
    for name, key in sources.items():
        parameters[name].set_data(np.reshape(parameter_dict[key].asnumpy(), parameters[name].shape))
    unused = [key for key in parameter_dict if key not in sources.values()]
    return [name for name in parameters if name not in sources], unused


@dataclass(frozen=True)
class CheckpointConfig:
    """How often ModelCheckpoint saves, and how many of its files it keeps."""

    save_checkpoint_steps: int = 1
    _: KW_ONLY
    keep_checkpoint_max: int = 5
    integrated_save: bool = True
    async_save: bool = False
    saved_network: Cell | None = None
    format: str = "ckpt"

    def __post_init__(self) -> None:
        at_least("save_checkpoint_steps", self.save_checkpoint_steps, 1)
        at_least("keep_checkpoint_max", self.keep_checkpoint_max, 1)
        one_of("format", self.format, _FORMATS)


class ModelCheckpoint(Callback):
    """Saves "prefix-epoch_step" now and then, and at the end. It replaces no earlier run's."""

    _observes = True

    def __init__(
        self, prefix: str = "CKP", directory: Any = None, config: CheckpointConfig | None = None
    ) -> None:
        self._folder, self._config = Path(directory or "."), config or CheckpointConfig()
        self._folder.mkdir(parents=True, exist_ok=True)
        taken = {path.name.rpartition("-")[0] for path in self._folder.iterdir()}
        numbered = (f"{prefix}_{number}" if number else prefix for number in range(len(taken) + 1))
        self._prefix = next(name for name in numbered if name not in taken)
        self._files, self._saved_step = deque[Path](), 0

    @property
    def latest_ckpt_file_name(self) -> str:
        """The path of the last file, or an empty string."""
        return str(self._files[-1]) if self._files else ""

    def step_end(self, run_context: RunContext) -> None:
        state = run_context.original_args()
        if state.cur_step_num % self._config.save_checkpoint_steps == 0:
            self.end(run_context)

    def end(self, run_context: RunContext) -> None:
        state, config = run_context.original_args(), self._config
        if state.mode != "train" or state.cur_step_num == self._saved_step:
            return
        step = (state.cur_step_num - 1) % state.batch_num + 1
        path = self._folder / f"{self._prefix}-{state.cur_epoch_num}_{step}.{config.format}"
        network = state.train_network if config.saved_network is None else config.saved_network
        save_checkpoint(network, path, format=config.format)
        self._saved_step = state.cur_step_num
        if path not in self._files:
            self._files.append(path)
        if len(self._files) > config.keep_checkpoint_max:
            self._files.popleft().unlink(missing_ok=True)
