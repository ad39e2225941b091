"""Named arrays on disk: safetensors, written and read, and .npz, read. Nothing is unpickled."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from simparallel.errors import Unsupported
from simparallel.host.buffers import Array
from simparallel.host.files import replacing

FORMAT, VERSION = "simparallel.checkpoint", 1
Location = str | os.PathLike[str]


class TensorFile(NamedTuple):
    """An open file. `versioned` says that it is a checkpoint, and not plain weights."""

    names: frozenset[str]
    read: Callable[[str], Array]
    versioned: bool


def write(path: Location, arrays: Mapping[str, Array]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if "__metadata__" in arrays:
        raise ValueError("safetensors reserves the name '__metadata__'. Rename that parameter.")
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    checksums = {name: _checksum(array) for name, array in packed.items()}
    metadata = {"schema": FORMAT, "version": str(VERSION), "crc32": json.dumps(checksums)}
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            save_file(packed, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}.") from None
        temporary.chmod(mode)  # the library makes its files private


@contextmanager
def opened(path: Location) -> Iterator[TensorFile]:
    """A damaged file raises ValueError, here or when a tensor is read."""
    from safetensors import SafetensorError, safe_open

    with open(path, "rb") as file:
        start = file.read(9)
    if start.startswith(b"PK") and not start.endswith(b"{"):
        with (
            _explained(path, zipfile.BadZipFile, zlib.error, EOFError),
            open(path, "rb") as file,
            np.load(file, allow_pickle=False) as archive,
        ):
            yield TensorFile(frozenset(archive.files), _npz_reader(path, archive), False)
        return
    with suppress(ImportError):
        import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
    with _explained(path, SafetensorError), safe_open(path, "np") as tensors:
        checksums = _checksums(path, tensors.metadata() or {})

        def read(name: str) -> Array:
            try:
                array: Array = tensors.get_tensor(name)
            except (TypeError, AttributeError):
                kind = tensors.get_slice(name).get_dtype()
                hint = " without the ml_dtypes package" * (kind == "BF16")
                raise Unsupported(f"{name!r} in {path} is {kind}: not supported{hint}.") from None
            if checksums is not None and checksums.get(name) != _checksum(array):
                raise ValueError(f"{path} is damaged: {name!r} does not match its checksum.")
            return array

        yield TensorFile(frozenset(tensors.keys()), read, checksums is not None)


def _npz_reader(path: Location, archive: Mapping[str, Array]) -> Callable[[str], Array]:
    def read(name: str) -> Array:
        with _explained(path, ValueError):
            return np.asarray(archive[name])

    return read


def _checksums(path: Location, metadata: Mapping[str, str]) -> dict[str, int] | None:
    if metadata.get("schema") != FORMAT:
        return None
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"{path} is a checkpoint of format version {metadata.get('version')}, and this "
            f"simparallel reads version {VERSION}. Upgrade simparallel."
        )
    with _explained(path, KeyError, TypeError, ValueError):
        return dict(json.loads(metadata["crc32"]))


def _checksum(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


@contextmanager
def _explained(path: Location, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise ValueError(
            f"{path} is truncated, damaged, or not a safetensors or .npz file of numbers: {error}"
        ) from None
