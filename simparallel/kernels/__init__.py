"""Numba kernels. Each module is imported on first use, so that `import simparallel` stays light.

A kernel sees one rank's C-contiguous shards, writes every element of its outputs, allocates
nothing, and is specialised on dtypes at most: never on shape, strategy or number of dimensions.

One that takes `picks` serves several ranks in turn. Each operand is then a stack of shards: turn t
reads shard `picks[t, i]` of input i, and nothing else, and writes shard t of each output.
"""

from simparallel.host.lazy import submodules

__getattr__ = submodules(__name__)
