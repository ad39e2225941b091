import pytest

from simparallel.frameworks import known


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_as_people_type_it_gives_its_causes(tmp_path, encoding):
    text = "# ours\r\n\r\n  dtensor:aten.gather   # reported\r\njax: at.max,  with x1 split"
    (tmp_path / "known").write_bytes(text.encode(encoding))
    assert known.read(tmp_path / "known") == {"dtensor: aten.gather", "jax: at.max, with x1 split"}


def test_adding_causes_keeps_the_remarks(tmp_path):
    known.add(tmp_path / "new", ["jax: roll"])
    assert (tmp_path / "new").read_text() == "version 1\njax: roll\n"
    (tmp_path / "old").write_text("jax: pad  # reported")
    known.add(tmp_path / "old", ["jax: roll"])
    assert (tmp_path / "old").read_text() == "jax: pad  # reported\njax: roll\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"version 2\n", "has version 2"),
        (b"jax: pad\naten.gather\n", "Line 2 .* is no cause"),
        (b"jax: pad\0\n", "Line 1 .* is no cause"),
        ("jax: pad".encode("utf-16"), "not text in UTF-8"),
    ],
)
def test_a_file_that_is_no_list_of_causes_is_refused(tmp_path, data, words):
    (tmp_path / "known").write_bytes(data)
    with pytest.raises(ValueError, match=words):
        known.read(tmp_path / "known")
