"""Strong stability: how fast a closed loop decays, and how far it can grow first."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import read_array
from jaxctrl.base.errors import StabilityError, checked
from jaxctrl.base.numerics import symmetric
from jaxctrl.base.tracing import cast, choose, compiled, float_dtype, settled
from jaxctrl.linalg.dense import Square, cholesky, product, singular_values
from jaxctrl.linalg.lyapunov import lyapunov
from jaxctrl.linalg.riccati import read_pair

# The rates are searched by golden sections of their logarithm, to 3%.
_SLOWEST, _FASTEST, _SECTIONS, _GOLDEN = 1e-7, 0.95, 14, (3 - 5**0.5) / 2

UNSTABLE_GAIN = (
    "K does not stabilise the plant: A - B K has an eigenvalue on or outside the unit circle. "
    "The convention is u = -K x. Check its sign, or take K from lqr."
)


class StrongStability(eqx.Module):
    """A proof that K is (kappa, gamma)-strongly stable.

    `A - B K = Q L Q^-1` with `|L| <= 1 - gamma` and `|K|, |Q|, |Q^-1| <= kappa`, in the
    spectral norm. Hence `|(A - B K)^t| <= kappa^2 (1 - gamma)^t`.
    """

    kappa: Float[Array, ""]
    gamma: Float[Array, ""]
    Q: Square
    L: Square


@settled
def strong_stability(A: Any, B: Any, K: Any) -> StrongStability:
    """Certify the gain `u = -K x`.

    A faster certified decay costs a larger kappa. Each rate gamma has a certificate from a Lyapunov
    equation. This returns the one with the least `kappa^2 / gamma`, the bound on the state per unit
    of disturbance.

    Raises:
        StabilityError: K does not stabilise the plant. NaN under a transformation.
    """
    A, B = read_pair(A, B)
    K = read_array(K, "K", B.shape[::-1])
    return checked(*_best_certificate(A, B, K), StabilityError(UNSTABLE_GAIN))


@compiled
def _best_certificate(*matrices: Array) -> tuple[StrongStability, Array]:
    A, B, K = cast(matrices, float_dtype(matrices))
    loop = A - product(B, K), singular_values(K)[0]
    fixed = jax.lax.stop_gradient(loop)

    def section(_: int, search: tuple[Array, ...]) -> tuple[Array, ...]:
        near, far, best, least = search
        trial = best + _GOLDEN * (far - best)
        bound = _certify(*fixed, jnp.exp(trial)).kappa ** 2 / jnp.exp(trial)
        # While no rate has been certified, the slower one is the better.
        better = (bound < least) | (jnp.isinf(least) & (trial < best))
        bound = jnp.where(jnp.isnan(bound), jnp.inf, bound)
        return choose(better, (best, far, trial, bound), (trial, near, best, least))

    slowest, fastest = np.log([_SLOWEST, _FASTEST]).astype(A.dtype)
    start = fastest, slowest, fastest, np.array(np.inf, A.dtype)
    found = _certify(*loop, jnp.exp(jax.lax.fori_loop(0, _SECTIONS, section, start)[2]))
    return found, jnp.isfinite(found.kappa)


def _certify(F: Square, gain: Array, gamma: Array) -> StrongStability:
    # F / (1 - gamma) contracts the norm of P, so the root of P is the change of basis.
    root, inverse = cholesky(symmetric(lyapunov(F / (1 - gamma), jnp.eye(len(F), dtype=F.dtype))))
    stretch = singular_values(root)
    Q = inverse.T * jnp.sqrt(stretch[0] * stretch[-1])
    kappa = jnp.maximum(jnp.sqrt(stretch[0] / stretch[-1]), gain)
    return StrongStability(kappa, gamma, Q, product(root.T, F, inverse.T))
