"""Other people's arrays, as NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel.dtypes import checked
from simparallel.errors import Unsupported
from simparallel.host.buffers import frozen
from simparallel.host.types import Array


def as_array(item: Any, what: str) -> Array:
    """An array from NumPy, `__array__`, DLPack or nested lists. It may share `item`'s memory."""
    if isinstance(item, np.ma.MaskedArray):
        raise Unsupported(f"{what} is a masked array, which is not supported.")
    if hasattr(item, "to_local"):
        raise TypeError(f"{what} is a DTensor; pass its to_local() or its full_tensor().")
    if hasattr(item, "detach") and hasattr(item, "cpu"):
        item = _from_torch(item.detach().cpu(), what)
    elif hasattr(item, "__dlpack__") and not hasattr(item, "__array__"):
        item = np.from_dlpack(item)
    elif isinstance(item, list | tuple):
        require_regular(item, what)
    array = np.asarray(item)
    try:
        return array.astype(checked(array.dtype), copy=False)
    except TypeError:
        found = type(item).__name__ if array.ndim == 0 else f"an array of {array.dtype}"
        raise TypeError(f"{what} must hold floats, integers or booleans, but is {found}.") from None


def read_only(item: Any) -> Any:
    """An argument that all ranks share. Its arrays, also in tuples, lists and dicts, become views
    that refuse writes. A container that has none stays the same object.
    """
    if isinstance(item, np.ndarray):
        return frozen(item.view())
    if type(item) not in (tuple, list, dict):
        return item
    old = list(item.values() if isinstance(item, dict) else item)
    new = list(map(read_only, old))
    if all(a is b for a, b in zip(old, new)):
        return item
    return dict(zip(item, new)) if isinstance(item, dict) else type(item)(new)


def _from_torch(tensor: Any, what: str) -> Any:
    if not str(tensor.dtype).endswith("bfloat16"):
        return tensor.numpy()
    try:
        import ml_dtypes
    except ImportError:
        raise Unsupported(f"{what} is bfloat16, which needs the ml_dtypes package.") from None
    return tensor.float().numpy().astype(ml_dtypes.bfloat16)


def require_regular(item: Any, what: str, path: str = "") -> tuple[int, ...]:
    """The shape of nested lists. If they have none, the error names two items that differ."""
    if not isinstance(item, list | tuple):
        return tuple(getattr(item, "shape", ()))
    shapes = [require_regular(part, what, f"{path}[{i}]") for i, part in enumerate(item)]
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"{what} is a ragged list: item {path}[0] has shape {shapes[0]}, but item "
                f"{path}[{index}] has {shape}."
            )
    return (len(shapes), *shapes[0]) if shapes else (0,)
