"""LQR for every plant near a model."""

import contextlib
import warnings
from typing import Any

import jax
import numpy as np

from jaxctrl.base.checks import as_positive
from jaxctrl.base.errors import InfeasibleError, InputError, is_traced
from jaxctrl.base.tracing import settled
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.lqr import lqr
from jaxctrl.core.cost import as_cost
from jaxctrl.linalg.lyapunov import solve_lyapunov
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
    import cvxpy as cp

    # The solver's tolerances are absolute, so it works in units of what LQR's loop does.
    n, m = B.shape
    with jax.enable_x64():
        spread = np.asarray(solve_lyapunov(A - B @ nominal, np.eye(n)))
    x_unit = np.sqrt(np.diag(spread))
    reach = np.linalg.norm(B / x_unit[:, None], axis=0)
    u_unit = 1 / np.where(reach > 0, reach, 1)
    units = np.concatenate([x_unit, u_unit])
    usual = np.vstack([np.eye(n), -nominal])
    weights = weights * np.outer(units, units) / (np.sum(weights * (usual @ spread @ usual.T)) or 1)

    X, Z, share = cp.Variable((n, n), symmetric=True), cp.Variable((m, n)), cp.Variable()
    moments, response = cp.Variable((n + m, n + m), symmetric=True), cp.vstack([X, Z])
    moved = np.hstack([A, B]) * units / x_unit[:, None] @ response
    leak = np.diag(np.repeat(radii, [n, m]) * units) @ response
    shares = cp.diag(cp.hstack([share * np.ones(n), (1 - share) * np.ones(m)]))

    def certificate(noise: float, gain: float) -> Any:
        zero = np.zeros((n, n + m))
        top, middle = [X - np.diag(noise / x_unit**2), moved, zero], [moved.T, X, leak.T]
        return cp.bmat([top, middle, [zero.T, leak, gain**2 * shares]])

    bounded = cp.bmat([[X, response.T], [response, moments]])
    constraints = [bounded >> 0, certificate(1, _LOOP_GAIN) >> 0]
    problem = cp.Problem(cp.Minimize(cp.trace(weights @ moments)), constraints)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(cp.SolverError):
        problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    if (proof := certificate(0, 1).value) is not None:
        # Whatever the solver's accuracy, a gain is returned only if it has a certificate.
        scale = 1 / np.sqrt(np.maximum(np.diag(proof), np.finfo(float).eps))
        if np.linalg.eigvalsh(scale[:, None] * proof * scale)[0] >= 0:
            gain = np.linalg.solve(np.asarray(X.value), np.asarray(Z.value).T).T
            return -u_unit[:, None] * gain / x_unit
    raise InfeasibleError(
        f"No gain can be certified for every plant within {radii[0]:.3g} of A and {radii[1]:.3g} "
        f"of B (the solver's status is {problem.status or 'failed'}). Collect more data to "
        "shrink the radii, or use lqr, which has no guarantee."
    )
