"""The opt-in alias that makes `import mindspore` resolve to simparallel."""

from simparallel.compat.alias import install, uninstall

__all__ = ["install", "uninstall"]
