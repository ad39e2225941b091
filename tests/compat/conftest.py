import importlib

import pytest

from simparallel import compat
from simparallel.frontend import context
from simparallel.frontend.mindspore2 import dataset_config


@pytest.fixture
def follow(monkeypatch):
    """Gives `mindspore` as it is in a release."""
    monkeypatch.setattr(context, "_general", {"device_target": "Ascend", "device_id": 0})
    dataset_config.set_seed(dataset_config.UNSEEDED)

    def follow(release):
        compat.uninstall()
        compat.install(release)
        return importlib.import_module("mindspore")

    yield follow
    compat.uninstall()


@pytest.fixture
def ms(follow):
    return follow("2")
