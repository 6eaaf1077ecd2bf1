"""Problems to test on, and second opinions in float64 NumPy that share no code with jaxctrl."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxctrl as jc
from benchmarks import shared

needs_data = pytest.mark.skipif(not shared.DATA.exists(), reason="shared/data is absent")
# For the few programs that take longer to run than to compile.
OPTIMISED = {"xla_backend_optimization_level": 1}


def random_plant(n, m, seed=0, radius=1.05):
    rng = np.random.default_rng(seed)
    A = rng.standard_normal((n, n))
    return radius * A / spectral_radius(A), rng.standard_normal((n, m))


def integrator():
    return jc.plants.double_integrator(), jc.QuadraticCost(np.eye(2), 1)


def noise(steps, n=2, seed=0):
    return np.random.default_rng(seed).standard_normal((steps, n))


def wave(steps, n=2, jitter=0.05):
    return np.sin(np.arange(steps)[:, None] / 8 + np.arange(n)) + jitter * noise(steps, n)


def total(system, controller, cost, w, **options):
    return float(jc.rollout(system, controller, cost, w, **options).total_cost)


def spectral_radius(F):
    return max(abs(np.linalg.eigvals(F)))


def norm(matrix):
    return np.linalg.norm(matrix, 2)


def lqr_gain(A, B, Q=None, R=None):
    Q = np.eye(len(A)) if Q is None else Q
    R = np.eye(B.shape[1]) if R is None else R
    P = scipy.linalg.solve_discrete_are(A, B, Q, R)
    return np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)


def lagged(w, t):
    return w[t] if t >= 0 else np.zeros(w.shape[1])


def simulate(A, B, K, policies, w, first=0, last=None):
    """The (x, u) at steps `first` to `last`, from x = 0, playing `policies(t)` at step t."""
    x, points = np.zeros(len(A)), []
    for t in range(first, len(w) if last is None else last + 1):
        u = -K @ x + sum(M @ lagged(w, t - 1 - i) for i, M in enumerate(policies(t)))
        points.append(np.concatenate([x, u]))
        x = A @ x + B @ u + lagged(w, t)
    return np.array(points)


def affine_in_policy(trajectory, shape):
    """The offset and Jacobian of a function that is affine in M."""
    offset = trajectory(np.zeros(shape)).ravel()
    basis = np.eye(np.prod(shape)).reshape(-1, *shape)
    return offset, np.column_stack([trajectory(M).ravel() - offset for M in basis])


def policy_response(A, B, K, w, memory):
    """Every (x, u) of a run, flattened, as an affine function of a fixed M."""
    return affine_in_policy(lambda M: simulate(A, B, K, lambda t: M, w), (memory, *K.shape))


def gpc_actions(A, B, K, w, memory, step_size, horizon, radii=None):
    """Algorithm 1 for the cost |x|^2 + |u|^2, with `horizon` transitions in the ideal cost."""
    policies = [np.zeros((memory, *K.shape))]
    for t in range(len(w) - 1):

        def ideal_point(M, t=t):
            return simulate(A, B, K, lambda _: M, w, first=max(t - horizon, 0), last=t)[-1]

        offset, jacobian = affine_in_policy(ideal_point, policies[0].shape)
        gradient = 2 * jacobian.T @ (offset + jacobian @ policies[-1].ravel())
        M = policies[-1] - step_size * gradient.reshape(policies[0].shape)
        if radii is not None:
            U, values, Vt = np.linalg.svd(M, full_matrices=False)
            M = U * np.minimum(values, radii[:, None])[:, None] @ Vt
        policies.append(M)
    return simulate(A, B, K, policies.__getitem__, w)[:, len(A) :], np.array(policies)


def directional_difference(function, point, direction, step=1e-6):
    ahead, behind = (
        function(*(p + sign * step * d for p, d in zip(point, direction, strict=True)))
        for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


def weighted_sum(tree):
    """One number that feels every entry."""
    rng = np.random.default_rng(0)
    return sum(jnp.vdot(rng.standard_normal(x.shape), x) for x in jax.tree.leaves(tree))


def direction_at(point):
    rng = np.random.default_rng(1)
    return tuple(rng.standard_normal(np.shape(x)) for x in point)


def with_gradients(function):
    """A function's value and its gradient in every argument, from one program."""
    return jax.jit(lambda *point: jax.value_and_grad(function, range(len(point)))(*point))


def along(gradients, direction):
    return sum(np.vdot(g, d) for g, d in zip(gradients, direction, strict=True))


def assert_slope(evaluate, point, direction, step=1e-6, **tolerances):
    """Check what `with_gradients` made against central differences."""
    expected = directional_difference(lambda *x: evaluate(*x)[0], point, direction, step)
    assert np.isfinite(expected)
    np.testing.assert_allclose(along(evaluate(*point)[1], direction), expected, **tolerances)


def assert_curvature(function, points, direction, step=1e-6, **tolerances):
    """Check first and second derivatives at each point, from one forward-over-reverse program."""

    @jax.jit
    def evaluate(*point):
        return jax.jvp(with_gradients(function), point, direction)

    def flat(results):
        return np.hstack([np.ravel(x) for x in jax.tree.leaves(results)])

    for point in points:
        expected = directional_difference(lambda *x: flat(evaluate(*x)[0]), point, direction, step)
        (_, gradients), changes = evaluate(*point)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(along(gradients, direction), expected[0], **tolerances)
        np.testing.assert_allclose(flat(changes), expected, **tolerances)


def padded(matrix, rows, columns):
    """The matrix in the corner of a larger one of zeros."""
    matrix = np.asarray(matrix, float)
    return np.pad(matrix, ((0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])))


def covariance(rng, size, rank=None, lead=()):
    """A random covariance: well conditioned, or of a given rank."""
    root = rng.standard_normal((*lead, size, rank or 2 * size))
    return root @ root.mT / root.shape[-1]


def swept_peak(A, B, C, D):
    """The largest gain over frequency, by ever finer sweeps around the best so far."""
    low, high = 0, np.pi
    for _ in range(4):
        angles = np.linspace(low, high, 200)
        shifted = np.exp(1j * angles)[:, None, None] * np.eye(len(A)) - A
        gains = np.linalg.norm(C @ np.linalg.solve(shifted, B[None]) + D, 2, axis=(1, 2))
        low, high = angles[gains.argmax()] + np.array([-1, 1]) * (angles[1] - angles[0])
    return gains.max() if spectral_radius(A) < 1 else 1e9


def stable_plant(n, m, p, seed=0, radius=0.8):
    """(A, B, C) with poles spread out, so that every state shows in a record."""
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.standard_normal((n, n)))[0]
    A = basis * np.linspace(radius, -0.6 * radius, n) @ basis.T
    B, C = (basis @ (rng.choice([-1, 1], (n, k)) * rng.uniform(0.7, 1.3, (n, k))) for k in (m, p))
    return A, B, C.T


def states_under(A, B, u, w=0, x0=0):
    """The T + 1 states under inputs of shape (..., T, m)."""
    pushes = np.moveaxis(u @ B.T + w, -2, 0)
    states = [x0 + 0 * pushes[0]]
    for push in pushes:
        states.append(states[-1] @ A.T + push)
    return np.stack(states, axis=-2)


def impulse_response(A, B, C, count):
    """`C B, C A B, ...`."""
    A, B, C = map(np.float64, (A, B, C))
    return np.array([C @ np.linalg.matrix_power(A, k) @ B for k in range(count)])


def assert_lowers_in_full_precision(function, *arguments, platforms=("cuda", "tpu")):
    # Exporting refuses these only because their format may change, which does not matter here.
    calls = "cuhybrid_eig_real", "cusolver_geev_ffi"
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in calls]
    export = jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=allowed)
    exported = export(*arguments)
    products = re.findall(r"stablehlo\.dot_general.*", exported.mlir_module())
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
