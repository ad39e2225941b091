import jax, jax.numpy as jnp, numpy as np; from jax import lax
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ('dp', 'tp'))
put = lambda x, *spec: lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))
def f(put, x0, x1):
    x0, x1 = put(x0, ('dp', 'tp')), put(x1, 'tp')
    y = jnp.convolve(x0, x1, 'valid')
    return [y]
x0 = np.array([-2.0, -1.0])
x1 = np.array([1.0, 2.0, -1.0])
run = jax.jit(f, static_argnums=0)
for sharded, unsharded in zip(run(put, x0, x1), run(lambda x, *_: x, x0, x1)):
    for own in sharded.addressable_shards:
        np.testing.assert_allclose(own.data, np.array(unsharded)[own.index], 1e-6, 1e-9)
