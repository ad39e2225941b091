"""Matrix products: through BLAS, and through our own tiles of registers."""

from simparallel.host.lazy import submodules

__getattr__ = submodules(__name__)
