import runpy
from pathlib import Path

from docs.examples import megatron_mlp


def test_the_megatron_example_passes_in_twenty_lines():
    assert len(Path(megatron_mlp.__file__).read_text().splitlines()) <= 20
    megatron_mlp.test_mlp()


def test_the_cell_example_is_checked():
    example = runpy.run_module("docs.examples.row_parallel_cell")
    assert example["report"].steps == 2
