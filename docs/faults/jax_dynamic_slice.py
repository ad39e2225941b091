import jax, jax.numpy as jnp, numpy as np; from jax import lax
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2,)), ('dp',))
put = lambda x, *spec: lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))
def f(put, x0, x1, x2):
    x0, x1, x2 = put(x0, None, None), put(x1), put(x2)
    y = lax.dynamic_slice(x0, [x1, x2], (2, 2)); y = put(y, None, 'dp')
    return [y]
x0 = np.array([[-4, -1, 9], [-10, 3, 7]])
x1 = np.array(1)
x2 = np.array(4)
run = jax.jit(f, static_argnums=0)
for sharded, unsharded in zip(run(put, x0, x1, x2), run(lambda x, *_: x, x0, x1, x2)):
    for own in sharded.addressable_shards:
        np.testing.assert_allclose(own.data, np.array(unsharded)[own.index], 1e-6, 1e-9)
