import pytest

from simparallel.host.files import write_atomically


@pytest.mark.parametrize("name", ["x" * 255, "\N{GRINNING FACE}" * 63, "\u6a21" * 85])
def test_any_name_that_the_file_system_takes_can_be_written(tmp_path, name):
    write_atomically(tmp_path / name, b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, b"new")]
