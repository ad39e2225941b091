"""Whichever bit of a file's headers is flipped, it gives the right tensors or a ValueError."""

import numpy as np
import pytest

from simparallel.host import tensor_files

# Larger than what zipfile reads at once, so that a shorter shape would stop before the checksum.
ARRAYS = {"w": np.arange(4096, dtype=np.float32).reshape(64, 64) % 7, "b": np.ones(3, np.float32)}
WRITERS = {
    "stored.npz": lambda path: np.savez(path, **ARRAYS),
    "compressed.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "checkpoint": lambda path: tensor_files.write(path, ARRAYS),
}


def read(path):
    try:
        with tensor_files.opened(path) as file:
            return {name: file.read(name) for name in file.names}
    except ValueError as error:
        assert path.name in str(error)
        return None


@pytest.mark.parametrize("name", WRITERS)
def test_no_flipped_bit_goes_unnoticed(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    content = path.read_bytes()
    places = range(len(content))
    assert read(path).keys() == ARRAYS.keys()
    with path.open("r+b", buffering=0) as file:
        for place in {*places[:320], *places[-360:]}:
            for mask in (1, 2, 4, 8, 16, 32, 64, 128, 0):
                file.seek(place)
                file.write(bytes([content[place] ^ mask]))
                if (found := read(path)) is not None:
                    assert found.keys() == ARRAYS.keys(), (place, mask)
                    for key, array in found.items():
                        assert array.dtype == np.float32
                        assert np.array_equal(array, ARRAYS[key]), (place, mask)
