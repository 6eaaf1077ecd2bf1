"""Time the Kalman filter beside dynamax's, on the same float32 problems in the same process.

Both return filtered means, covariances and the log-likelihood.
"""

import argparse
import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from dynamax import linear_gaussian_ssm as dynamax

import jaxctrl as jc
from benchmarks import shared

SIZES = [(2, 1), (4, 2), (8, 4), (16, 4), (32, 8), (64, 16), (128, 32)]
KINDS = ["single", "records", "models", "short", "varying"]


def ours(method, A, C, Sw, Sv, S0, y):
    found = method(jc.LinearSystem(A, C=C), jc.GaussianNoise(Sw, Sv, None, S0), y)
    return found.means, found.covariances, found.log_likelihood


def theirs(smooth, A, C, Sw, Sv, S0, y):
    p, n = C.shape
    parameters = dynamax.ParamsLGSSM(
        dynamax.ParamsLGSSMInitial(jnp.zeros(n), S0),
        dynamax.ParamsLGSSMDynamics(A, jnp.zeros(n), jnp.zeros((n, 0)), Sw),
        dynamax.ParamsLGSSMEmissions(C, jnp.zeros(p), jnp.zeros((p, 0)), Sv),
    )
    if smooth:
        found = dynamax.lgssm_smoother(parameters, y)
        return found.smoothed_means, found.smoothed_covariances, found.marginal_loglik
    found = dynamax.lgssm_filter(parameters, y)
    return found.filtered_means, found.filtered_covariances, found.marginal_loglik


def problem(n, p, steps, rng, varying):
    A = rng.standard_normal((n, n))
    A *= 0.95 / max(abs(np.linalg.eigvals(A)))
    A = A * rng.uniform(0.9, 1, (steps, 1, 1)) if varying else A
    C, y = rng.standard_normal((p, n)) / n**0.5, rng.standard_normal((steps, p))
    return A, C, 0.1 * np.eye(n), 0.5 * np.eye(p), np.eye(n), y


def measure(n, p, kind, rng, task):
    steps = 50 if kind == "short" else 1000
    batch = int(np.clip(2**14 // n**2, 4, 256)) if kind in ("records", "models") else 1
    problems = [problem(n, p, steps, rng, kind == "varying") for _ in range(batch)]
    stacked = [jnp.asarray(np.stack(parts)) for parts in zip(*problems, strict=True)]
    axes = {"records": [None] * 5 + [0], "models": [0] * 6}.get(kind, [None] * 6)
    arguments = [x[0] if axis is None else x for x, axis in zip(stacked, axes, strict=True)]
    smooth = task == "smoother"
    contenders = {
        "ours": functools.partial(ours, jc.kalman_smoother if smooth else jc.kalman_filter),
        "dynamax": functools.partial(theirs, smooth),
    }
    ready, compiling = {}, {}
    for name, function in contenders.items():
        if task == "gradient":
            function = jax.grad(lambda *x, function=function: function(*x)[2], (1, 3))
        # In dynamax, A[t] leads into step t and not out of it.
        shift = name == "dynamax" and kind == "varying"
        given = [jnp.roll(arguments[0], 1, axis=0), *arguments[1:]] if shift else arguments
        start = time.perf_counter()
        function = jax.vmap(function, tuple(axes)) if batch > 1 else function
        ready[name] = functools.partial(jax.jit(function).lower(*given).compile(), *given)
        compiling[name] = time.perf_counter() - start
    for found, expected in zip(ready["ours"](), ready["dynamax"](), strict=True):
        assert jnp.abs(found - expected).max() <= 2e-3 * jnp.abs(expected).max()
    seconds = shared.race(ready, repeats=5)
    return batch, {name: 1e9 * seconds[name] / steps / batch for name in ready}, compiling


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--task", choices=["filter", "smoother", "gradient"], default="filter")
    parser.add_argument("--kinds", choices=KINDS, nargs="+", default=KINDS)
    options = parser.parse_args()
    rng, gains = np.random.default_rng(options.seed), []
    print(shared.machine())
    print("ns a step for each record, speed-up, and seconds to compile")
    print("kind       n   p batch      ours   dynamax  speed-up  ours dynamax")
    for kind, (n, p) in itertools.product(options.kinds, SIZES):
        batch, step, compiling = measure(n, p, kind, rng, options.task)
        gains.append(step["dynamax"] / step["ours"])
        print(
            f"{kind:8}{n:4}{p:4}{batch:6}{step['ours']:10.0f}{step['dynamax']:10.0f}",
            f"{gains[-1]:9.2f} {compiling['ours']:5.1f} {compiling['dynamax']:7.1f}",
            flush=True,
        )
    print(f"geometric mean {shared.geometric_mean(gains):.2f}, least {min(gains):.2f}")


if __name__ == "__main__":
    main()
