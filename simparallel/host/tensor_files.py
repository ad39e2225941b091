"""Named arrays on disk: safetensors, written and read, and .npz, read. Nothing is unpickled."""

from __future__ import annotations

import io
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from simparallel.errors import Unsupported
from simparallel.host.files import replacing
from simparallel.host.types import Array

FORMAT, VERSION = "simparallel.checkpoint", 1
Location = str | os.PathLike[str]
# What zipfile raises for damage. A flipped flag can claim encryption or another compression.
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)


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
        with _explained(path, *_ZIP_ERRORS):
            archive = zipfile.ZipFile(path)
        with archive:
            yield _npz(path, archive)
        return
    with suppress(ImportError):
        import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
    with _explained(path, SafetensorError), safe_open(path, "np") as tensors:
        checksums = _checksums(path, tensors.metadata() or {})
        if checksums is not None and checksums.keys() != set(tensors.keys()):
            raise ValueError(f"{path} is damaged: its tensors are not those that it lists.")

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


def _npz(path: Location, archive: zipfile.ZipFile) -> TensorFile:
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    with _explained(path, *_ZIP_ERRORS):
        # The directory has no checksum, and damage to it can rename a member or hide the next.
        for member in archive.infolist():
            archive.open(member).close()  # which compares the name with the member's own header
            if b"PK\x01\x02" in member.comment + member.extra:
                raise ValueError(f"the entry of {member.filename!r} runs into the next")

    def read(name: str) -> Array:
        # zipfile verifies a member at its end, which NumPy does not reach if the header is wrong.
        with _explained(path, *_ZIP_ERRORS):
            content = io.BytesIO(archive.read(members[name]))
            return np.asarray(np.lib.format.read_array(content, allow_pickle=False))

    return TensorFile(frozenset(members), read, versioned=False)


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
