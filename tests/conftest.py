"""Each test starts from a clean context. The tests under peers/ run only when asked for."""

from pathlib import Path

import pytest

import simparallel as sp
from simparallel.operators import REGISTRY

pytest_plugins = ["pytester"]
PEERS = Path(__file__).with_name("peers")


def pytest_addoption(parser):
    parser.addoption("--peers", action="store_true", help="also run the tests under tests/peers")


def _wants_peers(config):
    named = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    return config.getoption("peers") or any(path.is_relative_to(PEERS) for path in named)


def pytest_ignore_collect(collection_path, config):
    return True if collection_path == PEERS and not _wants_peers(config) else None


def pytest_terminal_summary(terminalreporter, config):
    if not _wants_peers(config):
        names = ", ".join(sorted(path.name for path in PEERS.rglob("test_*.py")))
        terminalreporter.write_line(
            f"Left out tests/peers, which need PyTorch, JAX, MPI or Chromium: {names}. "
            "`tools/test --peers` runs them too."
        )


@pytest.fixture(autouse=True)
def clean_context():
    sp.context.reset_auto_parallel_context()
    sp.parallel.reset_algo_parameters()
    sp.parallel.reset_cost_model_context()
    sp.set_seed(0)


@pytest.fixture
def forget_definitions():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)
