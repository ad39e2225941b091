import jax, jax.numpy as jnp, numpy as np; from jax import lax
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2,)), ('dp',))
put = lambda x, *spec: lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))
def f(put, x0, x1, x2):
    x0, x1, x2 = put(x0, 'dp'), put(x1, None), put(x2, None)
    y = x0.at[x1].set(x2)
    return [y]
x0 = np.array([-2.0, 1.0, -1.0])
x1 = np.array([2])
x2 = np.array([-1.0])
run = jax.jit(f, static_argnums=0)
for sharded, unsharded in zip(run(put, x0, x1, x2), run(lambda x, *_: x, x0, x1, x2)):
    for own in sharded.addressable_shards:
        np.testing.assert_allclose(own.data, np.array(unsharded)[own.index], 1e-6, 1e-9)
