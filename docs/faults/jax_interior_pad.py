import jax, jax.numpy as jnp, numpy as np; from jax import lax
jax.config.update("jax_num_cpu_devices", 3)
jax.config.update("jax_enable_x64", True)
mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (3,)), ('dp',))
put = lambda x, *spec: lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))
def f(put, x0, x1):
    x0, x1 = put(x0, None), put(x1)
    y = lax.pad(x0, x1, [(1, 1, 2)]); y = put(y, 'dp')
    return [y]
x0 = np.array([1.0])
x1 = np.array(-1.0)
run = jax.jit(f, static_argnums=0)
for sharded, unsharded in zip(run(put, x0, x1), run(lambda x, *_: x, x0, x1)):
    for own in sharded.addressable_shards:
        np.testing.assert_allclose(own.data, np.array(unsharded)[own.index], 1e-6, 1e-9)
