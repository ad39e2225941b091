"""The common transforms of `dataset.vision` and `dataset.transforms`. Each maps NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from simparallel.errors import Unsupported
from simparallel.frontend.mindspore2.dataset import as_row
from simparallel.host.types import Array

_NAMES = "CenterCrop Compose HWC2CHW Normalize OneHot Rescale SlicePatches ToTensor TypeCast"
__all__ = _NAMES.split()


@dataclass
class Rescale:
    """image * rescale + shift, in float32."""

    rescale: float
    shift: float

    def __call__(self, image: Array) -> Array:
        return np.asarray(image * float(self.rescale) + self.shift, np.float32)


@dataclass
class Normalize:
    """(image - mean) / std for each channel, in float32."""

    mean: Sequence[float]
    std: Sequence[float]
    is_hwc: bool = True

    def __call__(self, image: Array) -> Array:
        shape = (-1,) if self.is_hwc or image.ndim == 2 else (-1, 1, 1)
        mean, std = (np.reshape(np.float32(x), shape) for x in (self.mean, self.std))  # type: ignore[arg-type]
        return np.asarray((image.astype(np.float32) - mean) / std)


class HWC2CHW:
    """Puts the channels first."""

    def __call__(self, image: Array) -> Array:
        return image if image.ndim == 2 else np.moveaxis(image, -1, -3)


class ToTensor:
    """Bytes of HWC as float32 of CHW, from 0 to 1."""

    def __call__(self, image: Array) -> Array:
        return np.asarray(np.moveaxis(np.atleast_3d(image), -1, 0) / 255, np.float32)


@dataclass
class CenterCrop:
    """The middle of an HWC image."""

    size: Any

    def __call__(self, image: Array) -> Array:
        height, width = np.broadcast_to(self.size, 2)
        top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
        if min(top, left) < 0:
            raise Unsupported(f"A CenterCrop of {self.size} would have to pad {image.shape}.")
        return image[top : top + height, left : left + width]


@dataclass
class SlicePatches:
    """Cuts an image's first two dimensions into patches, each of which is a column."""

    num_height: int = 1
    num_width: int = 1

    def __call__(self, image: Array) -> tuple[Array, ...]:
        if image.shape[0] % self.num_height or image.shape[1] % self.num_width:
            raise Unsupported(f"{self} would have to pad an image of shape {image.shape}.")
        bands = np.split(image, self.num_height)
        return tuple([patch for band in bands for patch in np.split(band, self.num_width, 1)])


@dataclass
class TypeCast:
    """Converts to a dtype."""

    data_type: Any

    def __call__(self, data: Array) -> Array:
        return np.asarray(data).astype(self.data_type)


@dataclass
class OneHot:
    """A label as a row with 1 in its place."""

    num_classes: int

    def __call__(self, label: Array) -> Array:
        if np.min(label) < 0 or np.max(label) >= self.num_classes:
            raise ValueError(f"The label {label} is not one of {self.num_classes} classes, from 0.")
        return np.eye(self.num_classes, dtype=np.asarray(label).dtype)[np.squeeze(label)]


@dataclass
class Compose:
    """Applies transforms in turn."""

    transforms: Sequence[Callable[..., Any]]

    def __call__(self, *data: Array) -> Any:
        for transform in self.transforms:
            data = as_row(transform(*data))
        return data[0] if len(data) == 1 else data
