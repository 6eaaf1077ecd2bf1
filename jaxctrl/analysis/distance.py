"""How far apart two models are, whatever their bases and orders."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError, StabilityError, checked, is_traced
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.lyapunov import impulse_response, lyapunov
from jaxctrl.models.bilinear_system import BilinearSystem
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant

# A Gramian gives a small distance to half the digits, so the first terms are summed directly.
_HEAD = 1024


@settled
def system_distance(
    first: LinearSystem | BilinearSystem,
    second: LinearSystem | BilinearSystem,
    *,
    steps: int | None = None,
) -> Scalar:
    """The root of the summed squared differences of two plants' Markov parameters.

    By default the sum is endless, and this is the H2 norm of the difference. With `steps` it runs
    over that many parameters from D on, and the plants may be unstable.

    Raises:
        StabilityError: the sum does not converge. NaN under a transformation.
    """
    if isinstance(first, BilinearSystem) != isinstance(second, BilinearSystem):
        raise InputError("One plant is bilinear and the other is not, so they cannot be compared.")
    a, b = (
        x.stacked if isinstance(x, BilinearSystem) else as_time_invariant(x)
        for x in (first, second)
    )
    if a.D.shape != b.D.shape:
        raise InputError(f"The plants have {a.D.shape} and {b.D.shape} (outputs, inputs).")
    if not is_traced((a.dt, b.dt)) and a.dt and b.dt and abs(a.dt / b.dt - 1) > 0.01:
        raise InputError(f"The plants have the sample times {a.dt:g} and {b.dt:g}.")
    distance = _distance(a, b, None if steps is None else as_count(steps, "steps", least=1))
    error = StabilityError("A plant is unstable, so the distance is not finite. Pass a few steps.")
    return checked(distance, jnp.isfinite(distance), error)


@compiled
def _distance(a: LinearSystem, b: LinearSystem, steps: int | None) -> Scalar:
    A, C = jax.scipy.linalg.block_diag(a.A, b.A), jnp.hstack([a.C, -b.C])
    states: Array = impulse_response(A, jnp.vstack([a.B, b.B]).astype(A.dtype), steps or _HEAD)
    energy = jnp.sum((a.D - b.D) ** 2) + jnp.sum(jnp.einsum("pn,tnm->tpm", C, states[:-1]) ** 2)
    if steps is None:
        energy += jnp.maximum(jnp.sum(lyapunov(A, C.T @ C) @ states[-1] * states[-1]), 0)
    return energy * inverse_root(energy)
