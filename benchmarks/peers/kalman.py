"""Kalman filtering in float32 beside dynamax. Both give means, covariances and the likelihood."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from dynamax import linear_gaussian_ssm as dynamax

import jaxctrl as jc
from benchmarks.peers.harness import Row, called

# The task, the way, what varies (with time, or across a batch), n, p, the steps and the batch.
CASES = [
    ("filter", "eager", "", 4, 2, 1000, 1),
    ("filter", "jit", "", 48, 12, 1000, 1),
    ("filter", "jit", "", 10, 3, 50, 1),
    ("filter", "jit", "", 48, 12, 50, 1),
    ("filter", "jit", "A(t)", 4, 2, 1000, 1),
    ("filter", "jit", "A(t)", 24, 6, 1000, 1),
    ("filter", "vmap", "records", 6, 2, 500, 100),
    ("filter", "vmap", "models", 6, 2, 500, 100),
    ("filter", "grad", "", 4, 2, 1000, 1),
    ("filter", "grad", "", 24, 6, 500, 1),
    ("predictor", "jit", "", 4, 2, 10_000, 1),
    ("smoother", "jit", "", 4, 2, 1000, 1),
    ("smoother", "eager", "", 24, 6, 500, 1),
]


def ours(task, A, C, Sw, Sv, S0, y):
    method = getattr(jc, f"kalman_{task}")
    found = method(jc.LinearSystem(A, C=C), jc.GaussianNoise(Sw, Sv, None, S0), y)
    first = int(task == "predictor")  # its row 0 is the prior
    means, covariances = found.means, found.covariances
    return *((x[first:] if first else x) for x in (means, covariances)), found.log_likelihood


def theirs(task, A, C, Sw, Sv, S0, y):
    p, n = C.shape
    parameters = dynamax.ParamsLGSSM(
        dynamax.ParamsLGSSMInitial(jnp.zeros(n), S0),
        dynamax.ParamsLGSSMDynamics(A, jnp.zeros(n), jnp.zeros((n, 0)), Sw),
        dynamax.ParamsLGSSMEmissions(C, jnp.zeros(p), jnp.zeros((p, 0)), Sv),
    )
    if task == "smoother":
        found = dynamax.lgssm_smoother(parameters, y)
        return found.smoothed_means, found.smoothed_covariances, found.marginal_loglik
    found = dynamax.lgssm_filter(parameters, y)
    if task == "predictor":
        covariances = A @ found.filtered_covariances @ A.T + Sw
        return found.filtered_means @ A.T, covariances, found.marginal_loglik
    return found.filtered_means, found.filtered_covariances, found.marginal_loglik


def problem(rng, n, p, steps):
    A = rng.standard_normal((n, n))
    A *= 0.95 / np.abs(np.linalg.eigvals(A)).max()
    C, y = rng.standard_normal((p, n)) / n**0.5, rng.standard_normal((steps, p))
    return A, C, 0.1 * np.eye(n), 0.5 * np.eye(p), np.eye(n), y


def row(rng, task, way, varying, n, p, steps, batch):
    problems = [problem(rng, n, p, steps) for _ in range(batch)]
    axes = (0 if varying == "models" else None,) * 5 + (0 if batch > 1 else None,)
    stacks = map(np.float32, zip(*problems, strict=True))
    A, *rest = (x[0] if axis is None else x for x, axis in zip(stacks, axes, strict=True))
    into = A
    if varying == "A(t)":
        A = A * rng.uniform(0.9, 1, (steps, 1, 1))
        into = np.roll(A, 1, axis=0)  # in dynamax, A[t] leads into step t and not out of it

    def call(library, A):
        function = functools.partial(library, task)
        if way == "eager":  # dynamax would compile on every call without jit
            return functools.partial(function if library is ours else jax.jit(function), A, *rest)
        if way == "grad":
            return called(jax.grad(lambda *given: function(*given)[2], (0, 1, 3)), A, *rest)
        return called(jax.vmap(function, axes) if way == "vmap" else function, A, *rest)

    size = f"n={n} p={p} T={steps} {varying}" + f" x{batch}" * (batch > 1)
    return Row(f"kalman_{task}", way, size, call(ours, A), {"dynamax": call(theirs, into)}, 2e-3)


def rows(rng):
    return (row(rng, *case) for case in CASES)
