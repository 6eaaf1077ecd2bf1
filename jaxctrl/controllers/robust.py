"""LQR for every plant near a model."""

from typing import Any

import numpy as np
import scipy

from jaxctrl.base.checks import as_positive
from jaxctrl.base.errors import InfeasibleError, InputError, is_traced
from jaxctrl.base.tracing import settled
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.lqr import lqr
from jaxctrl.core.cost import as_cost
from jaxctrl.linalg.conic import Affine, minimise_conic, unknowns
from jaxctrl.models.linear_system import LinearSystem

# The bound on the loop's gain from the model's error back to itself. Any value below one is safe.
_LOOP_GAIN = 0.999


@settled
def robust_lqr(system: LinearSystem, cost: Any, radii: Any) -> LinearController:
    """A gain that stabilises every plant whose A and B are within `radii` of the model's.

    Among the gains that one quadratic certificate proves so, it has the least cost on the model
    under unit noise. The program is that of Dean, Mania, Matni, Recht and Tu. It needs the
    `convex` extra, and does not run under a transformation.

    Args:
        system: the model.
        cost: a quadratic cost.
        radii: bounds on the spectral norms of the errors in A and in B, as from `error_radii`.

    Raises:
        InfeasibleError: no gain can be certified for errors this large.
        StabilityError: the model itself cannot be stabilised.
    """
    if is_traced((system, cost, radii)):
        raise InputError("robust_lqr calls a solver outside JAX, so it cannot be traced.")
    radii = np.asarray(as_positive(radii, "radii", (2,), or_zero=True), float)
    nominal = lqr(system, cost)
    A, B, weights, K = (
        np.asarray(matrix, float)
        for matrix in (system.A, system.B, as_cost(cost).quadratic_weights(), nominal.K)
    )
    robust = _solve(A, B, weights, K, radii).astype(system.A.dtype)
    if nominal.offset is None:
        return LinearController(robust)
    # Hold the same steady state as LQR does.
    offset = np.asarray(nominal.offset)
    steady = np.linalg.solve(np.eye(len(A)) - A + B @ K, B @ offset)
    return LinearController(robust, (offset + (robust - K) @ steady).astype(robust.dtype))


def _solve(A: Any, B: Any, weights: Any, nominal: Any, radii: Any) -> np.ndarray:
    # The solver's tolerances are absolute, so it works in units of what LQR's loop does.
    n, m = B.shape
    spread = scipy.linalg.solve_discrete_lyapunov(A - B @ nominal, np.eye(n))
    x_unit = np.sqrt(np.diag(spread))
    reach = np.linalg.norm(B / x_unit[:, None], axis=0)
    u_unit = 1 / np.where(reach > 0, reach, 1)
    units = np.concatenate([x_unit, u_unit])
    usual = np.vstack([np.eye(n), -nominal])
    weights = weights * np.outer(units, units) / (np.sum(weights * (usual @ spread @ usual.T)) or 1)

    one, X, Z, power, share = unknowns(n, (m, n), m, 1)
    response = np.concatenate([X, Z], axis=1)
    moved = np.hstack([A, B]) * units / x_unit[:, None] @ response
    leak = (np.repeat(radii, [n, m]) * units)[:, None] * response
    shares = np.where(np.arange(n + m) < n, share, one - share) * np.eye(n + m)

    def certificate(noise: float, gain: float) -> Affine:
        top, zero = X - one * np.diag(noise / x_unit**2), np.zeros_like(leak)
        rows = [top, moved, zero.mT], [moved.mT, X, leak.mT], [zero, leak, gain**2 * shares]
        return np.block(list(rows))

    moments = np.block([[X, Z.mT], [Z, power]])  # of the state and the action
    found = minimise_conic(
        np.sum(weights * moments, axis=(1, 2)),
        semidefinite=[moments, certificate(1, _LOOP_GAIN)],
        tolerance=1e-12,
    )
    # Whatever the solver's accuracy, a gain is returned only if it has a certificate.
    proof = found.value(certificate(0, 1))
    if np.isfinite(proof).all() and (np.diag(proof)[: 2 * n] > 0).all():
        scale = 1 / np.sqrt(np.maximum(np.diag(proof), np.finfo(float).eps))
        if np.linalg.eigvalsh(scale[:, None] * proof * scale)[0] >= 0:
            return -u_unit[:, None] * np.linalg.solve(found.value(X), found.value(Z).T).T / x_unit
    raise InfeasibleError(
        f"No gain can be certified for every plant within {radii[0]:.3g} of A and {radii[1]:.3g} "
        f"of B (the solver's status is {found.status}). Collect more data to "
        "shrink the radii, or use lqr, which has no guarantee."
    )
