"""Linear models of any plant, by automatic differentiation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxctrl.base.checks import as_count, as_series, check_covers, read_array
from jaxctrl.base.errors import InputError, checked_finite, is_traced
from jaxctrl.base.tracing import cast, compiled, float_dtype
from jaxctrl.core.system import Observation, State, System, Time, as_system
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.saturation import unsaturated


def linearize(system: System, x: Any = None, u: Any = None, *, t: Any = 0) -> LinearSystem:
    """The model of small deviations from a point, or from a trajectory.

    It holds only the Jacobians. About a point that is not an equilibrium, the drift is left out.

    Args:
        system: any plant. Actuator limits are ignored.
        x: a state, by default zero. Or a row for each step, with or without the last state, as in
            `run.states`; the result then varies in time.
        u: an action, by default zero; or a row for each step.
        t: the index of the step, or of the trajectory's first.

    Raises:
        InputError: the plant has no finite derivative there.
    """
    system = unsaturated(as_system(system))[0]
    n, m = system.state_dim, system.action_dim
    x = read_array(np.zeros(n, float_dtype(system)) if x is None else x, "x", (n,), ("T", n))
    u = np.zeros((*x.shape[:-1], m), x.dtype) if u is None else u
    u = read_array(u, "u", (m,)) if x.ndim == 1 else as_series(u, "u", m)
    if x.ndim == 2 and len(x) - len(u) not in (0, 1):
        raise InputError(f"u has {len(u)} rows, so x needs that or one more, but has {len(x)}.")
    rows = as_count(len(u), "The number of rows in u", least=1) if x.ndim == 2 else 1
    if not is_traced(t):
        check_covers(as_count(t, "t") + rows, {"system": system.steps})
    matrices = _jacobians(system, x, u, t if is_traced(t) else np.int32(t))
    error = InputError("The plant's derivative is not finite there. Choose a point off its kinks.")
    return LinearSystem(*checked_finite(matrices, error), dt=getattr(system, "dt", None))


@compiled
def _jacobians(system: System, x: Array, u: Array, t: Any) -> tuple[Any, ...]:
    system, x, u = cast((system, x, u), float_dtype((system, x, u)))
    t, late = jnp.int32(t), system.observes == "late output"

    n = system.state_dim

    def respond(point: Array, t: Time) -> tuple[State, Observation]:
        x, u = point[:n], point[n:]
        return system.step(x, u, jnp.zeros_like(x), t), system.observe(x, u if late else None, t)

    if x.ndim == 1:
        moves, seen = jax.jacfwd(respond)(jnp.append(x, u), t)
    else:
        time, points = t + jnp.arange(len(u), dtype=t.dtype), jnp.hstack([x[: len(u)], u])
        moves, seen = jax.vmap(jax.jacfwd(respond))(points, time)
    C, D = None if system.observes == "state" else seen[..., :n], seen[..., n:] if late else None
    return moves[..., :n], moves[..., n:], C, D
