"""Strong stability: how fast a closed loop decays, and how far it can grow first."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array
from jaxctrl.base.errors import StabilityError, checked
from jaxctrl.base.numerics import symmetric
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.linalg.lyapunov import Square, lyapunov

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

    A faster certified decay costs a larger kappa. This returns the certificate with the least
    `kappa^2 / gamma`, the bound on the state per unit of disturbance, over a grid of rates.

    Raises:
        StabilityError: K does not stabilise the plant. NaN under a transformation.
    """
    A = as_array(A, "A", ("n", "n"))
    B = as_array(B, "B", (len(A), "m"))
    certificate = _best_certificate(A, B, as_array(K, "K", B.shape[::-1]))
    return checked(certificate, jnp.isfinite(certificate.kappa), StabilityError(UNSTABLE_GAIN))


@compiled
def _best_certificate(*matrices: Array) -> StrongStability:
    A, B, K = cast(matrices, float_dtype(matrices))

    def certify(gamma: Array) -> StrongStability:
        F = A - B @ K
        # F / (1 - gamma) contracts the norm of P, so the root of P is the change of basis.
        P = lyapunov(F / (1 - gamma), jnp.eye(len(F), dtype=F.dtype))
        root = jnp.linalg.cholesky(symmetric(P)).T
        stretch = jnp.linalg.svdvals(root)
        inverse_Q = root / jnp.sqrt(stretch[0] * stretch[-1])
        Q = jnp.linalg.inv(inverse_Q)
        kappa = jnp.maximum(jnp.sqrt(stretch[0] / stretch[-1]), jnp.linalg.svdvals(K)[0])
        return StrongStability(kappa, gamma, Q, inverse_Q @ F @ Q)

    rates = jnp.geomspace(1e-7, 0.95, 96, dtype=A.dtype)
    bounds = jax.lax.map(lambda gamma: certify(gamma).kappa ** 2 / gamma, rates)
    return certify(rates[jnp.nanargmin(jax.lax.stop_gradient(bounds))])
