"""Does JAX clamp a dynamic slice's start once, or again for each shard of the output?

JAX 0.10.2 does it for each shard. Run: python docs/examples/jax_slice.py
"""

import jax
import numpy as np

import simparallel as sp
from simparallel.adapters import jax as sp_jax

jax.config.update("jax_num_cpu_devices", 2)
x, split = np.arange(8), sp_jax.from_layout(sp.Mesh(x=2).layout("x"), jax.devices("cpu"))


def window(x: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_slice(x, (start,), (6,))


def verdict(start: int) -> str:
    found = jax.jit(window, out_shardings=split)(x, start)
    try:
        sp_jax.check(found, x[min(start, 2) :][:6])
    except sp.Mismatch as error:
        return f"BUG, it gives {found}. {error}"
    return "right" if start <= 2 else "right: this version has fixed the bug"


if __name__ == "__main__":
    print(f"jax {jax.__version__}, start 1:", verdict(1))
    print(f"jax {jax.__version__}, start 7:", verdict(7))
