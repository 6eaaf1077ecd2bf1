"""What the areas timed beside Slycot share. They run in float64, the only precision that it has."""

import jax
import numpy as np
import slycot

from benchmarks.peers.harness import Row, called


def plant(rng, n, m, radius=0.95):
    """A, B, C and D, with as many outputs as inputs."""
    A = rng.standard_normal((n, n))
    A *= radius / np.abs(np.linalg.eigvals(A)).max()
    return A, *(rng.standard_normal(shape) for shape in [(n, m), (m, n), (m, m)])


def lyapunov(A, Q):
    """The X of `X = A X A' + Q`."""
    _, _, X, scale, *_ = slycot.sb03md57(A.T.copy(), C=-Q, dico="D")
    return X / scale


def dare(A, B, Q, R):
    """By the Schur method, which is quicker than the QZ that python-control and SciPy use."""
    return slycot.sb02md(len(A), A.copy(), B @ np.linalg.solve(R, B.T), Q.copy(), "D", "I")[0]


def gain(A, B, R, P):
    return np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)


def in_ways(feature, ours, peers, draw, cases, agree=1e-6):
    """A row for each (way, n, m) of `cases`, or ("vmap", n, m, batch), on `draw(n, m)`.

    An eager call starts from NumPy arrays, so it pays for building and checking the models too.
    The peers take a batch one problem at a time.
    """
    for way, n, m, *batch in cases:
        name, _, detail = feature.partition(": ")
        size = f"{detail} n={n} m={m}".strip()
        if batch:
            problems = [draw(n, m) for _ in range(*batch)]
            stacked = map(np.stack, zip(*problems, strict=True))
            call, size = called(jax.vmap(ours), *stacked), f"{size} x{len(problems)}"
            others = {k: lambda f=f, x=problems: [f(*one) for one in x] for k, f in peers.items()}
        else:
            given = draw(n, m)
            call = (lambda x=given: ours(*x)) if way == "eager" else called(ours, *given)
            others = {k: lambda f=f, x=given: f(*x) for k, f in peers.items()}
        yield Row(name, way, size, call, others, lambda a, b: _close(a, b, agree))


def _close(found, expected, tolerance):
    return np.abs(np.asarray(found) - expected).max() <= tolerance * np.abs(expected).max()
