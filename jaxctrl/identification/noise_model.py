"""Independent process and measurement noise that account for a predictor's errors."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxctrl.base.numerics import symmetric
from jaxctrl.identification.predictor import Predictor
from jaxctrl.linalg.covariance import narrowed
from jaxctrl.linalg.dense import Square, cholesky, inverse, product, unpooled
from jaxctrl.linalg.lyapunov import lyapunov, stabilised

_ITERATIONS, _PULL = 200, 0.03
# The least share of the errors' covariance that is put down to the sensors.
_SENSOR_SHARE = 1e-3


def noise_covariances(model: Predictor, innovation: Square) -> tuple[Square, Square]:
    """The covariances under which the errors come nearest to being white, with this covariance.

    The errors' autocovariances are linear in the two (Odelson, Rajamani and Rawlings), so this is
    least squares over semidefinite matrices, which alternating directions solve.
    """
    assert model.K is not None
    (p, n), dtype = model.C.shape, model.C.dtype
    # Work where the errors, and the Gramian of the state's effect on them, are the identity.
    from_outputs, to_outputs = cholesky(innovation)
    to_states = _gramian_root(model.loop, to_outputs @ model.C)
    from_states = inverse(to_states)
    F = stabilised(to_states @ model.loop @ from_states, jnp.ones(n, dtype))
    C, K = to_outputs @ model.C @ from_states, to_states @ model.K @ from_outputs

    def autocovariances(joint: Array) -> Array:
        joint = symmetric(joint.reshape(n + p, n + p))
        Q, R = joint[:n, :n], joint[n:, n:]
        P = lyapunov(F.T, Q + K @ R @ K.T)
        parts = C @ P @ C.T + R, 2**0.5 * (F @ P @ C.T - K @ R), joint[:n, n:]
        return jnp.concatenate([part.ravel() for part in parts])

    identity = jnp.eye((n + p) ** 2, dtype=dtype)
    effects = jax.vmap(autocovariances)(identity)
    aim = effects[:, : p * p] @ jnp.eye(p, dtype=dtype).ravel()
    root = inverse(narrowed(jnp.hstack([effects, _PULL**0.5 * identity])))

    def alternate(_: int, carry: tuple[Square, Array]) -> tuple[Square, Array]:
        factor, slack = carry
        free = root @ (aim + _PULL * (product(factor, factor.T).ravel() - slack)) @ root + slack
        values, vectors = unpooled(lambda x: jnp.linalg.eigh(x))(free.reshape(factor.shape))
        factor = vectors * jnp.sqrt(jnp.maximum(values, 0))[None]
        return factor, free - product(factor, factor.T).ravel()

    start = jnp.zeros((n + p, n + p), dtype), jnp.zeros_like(aim)
    factor, _ = jax.lax.fori_loop(0, _ITERATIONS, alternate, start)
    process, measurement = from_states @ factor[:n], from_outputs @ factor[n:]
    return process @ process.T, measurement @ measurement.T + _SENSOR_SHARE * innovation


def _gramian_root(F: Square, C: Array) -> Square:
    """An invertible W with `W'W` near the observability Gramian, by doubling on the root."""
    faint = jnp.finfo(F.dtype).eps ** 0.5 * jnp.linalg.norm(C) * jnp.eye(len(F), dtype=F.dtype)

    def double(_: int, carry: tuple[Square, Square]) -> tuple[Square, Square]:
        power, root = carry
        return power @ power, narrowed(jnp.hstack([root, power @ root]))

    return jax.lax.fori_loop(0, 16, double, (F.T, narrowed(jnp.hstack([C.T, faint]))))[1].T
