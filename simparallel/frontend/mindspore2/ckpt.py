"""MindSpore's own checkpoint format: a protocol buffer with a list of named tensors.

Checkpoint {1: repeated Value {1: name, 2: Tensor {1: repeated dims, 2: type, 3: content}}}.
A large tensor is several values of one name.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from simparallel.errors import Unsupported
from simparallel.host.types import Array

_NUMBER, _BYTES = 0, 2
_TYPES = "Bool Float16 Float32 Float64 Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64"
_BY_DTYPE = {name.lower(): name for name in _TYPES.split()}


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | _NUMBER) + _varint(value)
    return _varint(number << 3 | _BYTES) + _varint(len(value)) + value


def encode(arrays: Mapping[str, Array | str]) -> bytes:
    values = []
    for name, array in arrays.items():
        if isinstance(array, str):
            shape, kind, content = [0], "str", array.encode("utf-32-le")
        elif array.dtype.name in _BY_DTYPE:
            shape, kind, content = [*array.shape], _BY_DTYPE[array.dtype.name], array.tobytes()
        else:
            raise Unsupported(f"{name!r} is {array.dtype}, which needs format='safetensors'.")
        dims = b"".join([_field(1, size) for size in shape])
        tensor = dims + _field(2, kind.encode()) + _field(3, content)
        values.append(_field(1, _field(1, name.encode()) + _field(2, tensor)))
    return b"".join(values)


def _fields(data: memoryview) -> Iterator[tuple[int, Any]]:
    place = 0

    def varint() -> int:
        nonlocal place
        number = shift = 0
        while True:
            byte, place = data[place], place + 1
            number, shift = number | (byte & 127) << shift, shift + 7
            if byte < 128:
                return number

    while place < len(data):
        key, value = varint(), varint()
        if key & 7 not in (_NUMBER, _BYTES) or (key & 7 == _BYTES and place + value > len(data)):
            raise ValueError("a field is cut short, or of an unknown kind")
        if key & 7 == _BYTES:
            place += value
            yield key >> 3, data[place - value : place]
        else:
            yield key >> 3, value


def decode(data: bytes) -> dict[str, Any]:
    """Arrays, and strings, by name. Damage raises ValueError, IndexError, KeyError or TypeError."""
    found: dict[str, tuple[list[int], str, list[bytes]]] = {}
    for _, value in _fields(memoryview(data)):
        entry = dict(_fields(value))
        fields = list(_fields(entry[2]))
        dims, rest = [x for number, x in fields if number == 1], dict(fields)
        name, kind = bytes(entry[1]).decode(), bytes(rest[2]).decode()
        found.setdefault(name, (dims, kind, []))[2].append(bytes(rest[3]))
    return {name: _array(name, dims, kind, b"".join(x)) for name, (dims, kind, x) in found.items()}


def _array(name: str, dims: list[int], kind: str, content: bytes) -> Any:
    if kind == "str":
        return content.decode("utf-32-le")
    if kind.lower() not in _BY_DTYPE:
        raise Unsupported(f"{name!r} is of the type {kind}, which needs format='safetensors'.")
    return np.frombuffer(content, kind.lower()).reshape(() if dims == [0] else dims)
