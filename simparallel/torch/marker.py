"""`@pytest.mark.ranks(4)`: the test's body runs on each of that many ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any

import pytest

from simparallel.torch.calling import run


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(n, backend='gloo', timeout=60): run the test on n ranks of torch.distributed",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fixtures are made once, before the fork. Hypothesis draws there too, for all ranks."""
    marker = item.get_closest_marker("ranks")
    if marker is None or not isinstance(item, pytest.Function):
        return (yield)
    handle = getattr(item.obj, "hypothesis", None)
    owner, name = (handle, "inner_test") if handle else (item, "obj")
    body: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(body)
    def on_ranks(*args: Any, **kwargs: Any) -> None:
        run(lambda: body(*args, **kwargs), *marker.args, **marker.kwargs)

    setattr(owner, name, on_ranks)
    try:
        return (yield)
    finally:
        setattr(owner, name, body)
