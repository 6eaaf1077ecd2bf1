"""How far apart two models are, whatever their bases and orders."""

import jax
import jax.numpy as jnp

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError, is_traced
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.accuracy import Error, accurate
from jaxctrl.linalg.energy import norm, observed_response, response_norm
from jaxctrl.linalg.lyapunov import explain_divergence
from jaxctrl.models.bilinear_system import BilinearSystem
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant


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
        PrecisionError: a pole is too near the unit circle for this dtype.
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

    def explain() -> str:
        if steps is not None:
            return "A plant's response overflowed, so the distance is not finite. Pass fewer steps."
        return f"{explain_divergence(jax.scipy.linalg.block_diag(a.A, b.A))} Or pass a few steps."

    steps = None if steps is None else as_count(steps, "steps", least=1)
    return accurate(*_distance(a, b, steps), explain)


@compiled
def _distance(a: LinearSystem, b: LinearSystem, steps: int | None) -> tuple[Scalar, Error]:
    a, b = cast((a, b), float_dtype((a, b)))
    A = jax.scipy.linalg.block_diag(a.A, b.A)
    B, C, D = jnp.vstack([a.B, b.B]), jnp.hstack([a.C, -b.C]), a.D - b.D
    if steps is None:
        return response_norm(A, B, C, D)
    distance = norm(jnp.append(D, observed_response(A, B, C, steps - 1)[1]))
    return distance, jax.lax.stop_gradient(0 * distance)
