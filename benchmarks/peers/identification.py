"""Models from data, beside SIPPY, jax-sysid, python-control, SciPy, NumPy and plain JAX."""

from functools import partial

import control
import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view

import jaxctrl as jc
from benchmarks.peers import _identifiers
from benchmarks.peers.harness import Row, called, close


def experiment(rng, steps, n, m, p, lead=()):
    """Inputs, states and noisy outputs in float32, of a stable plant with process noise."""
    u = rng.standard_normal((*lead, steps, m), np.float32)
    pushes = u @ rng.standard_normal((m, n)) + 0.1 * rng.standard_normal((*lead, steps, n))
    modes = [
        scipy.signal.lfilter([1], [1, -pole], pushes[..., k])
        for k, pole in enumerate(np.linspace(-0.7, 0.9, n))
    ]
    x = np.insert(np.stack(modes, axis=-1), 0, 0, axis=-2)
    y = x[..., :-1, :] @ rng.standard_normal((n, p)) + 0.1 * rng.standard_normal((*lead, steps, p))
    return u, np.float32(x), np.float32(y)


def matrices(system):
    return system.A, system.B, system.C, system.D


def simulated(model, u):
    return scipy.signal.dlsim((*map(np.float64, model), 1), u)[1]


def each(function, *batches):
    return jax.tree.map(lambda *parts: np.stack(parts), *map(function, *batches))


def identify_rows(rng, steps, n, m, p):
    u, _, y = experiment(rng, steps, n, m, p)

    def fits_as_well(*models):
        ours, theirs = (np.linalg.norm(y - simulated(model, u)) for model in models)
        return not ours > 1.02 * theirs

    peers = {name: partial(_identifiers.fit, name, u, y, n) for name in _identifiers.METHODS}
    size = f"T={steps} n={n} m={m} p={p}"
    yield Row(
        "identify",
        "eager",
        size,
        lambda: matrices(jc.identify(u, y, n).system),
        peers,
        fits_as_well,
    )


def identify_batch_rows(rng, count=8, n=3):
    u, _, y = experiment(rng, 1000, n, 1, 1, (count,))
    ours = called(jax.vmap(lambda u, y: matrices(jc.identify(u, y, n).system)), u, y)
    peers = {"SIPPY": lambda: each(partial(_identifiers.fit, "SIPPY", order=n), u, y)}
    yield Row("identify", "vmap", f"{count} x T=1000 n={n}", ours, peers, None)


def model_rows(rng, steps=2000, n=4, m=2, p=2):
    u, _, y = experiment(rng, steps, n, m, p)
    A, B, C = np.diag(np.linspace(-0.7, 0.9, n)), *map(rng.standard_normal, [(n, m), (p, n)])
    plant, rest = (A, B, C, np.zeros((p, m))), (np.zeros(m), np.zeros(p), None, None, None, None)
    model = jc.IdentifiedModel(jc.LinearSystem(*plant), None, *rest)

    def score():
        free = (C[None] * np.diag(A) ** np.arange(steps)[:, None, None]) / y.std(axis=0)[:, None]
        errors = (y - simulated(plant, u)) / y.std(axis=0)
        errors -= free @ np.linalg.lstsq(free.reshape(-1, n), errors.ravel())[0]
        return 100 * (1 - np.sqrt(np.mean(errors**2, axis=0)))

    size, peers = f"T={steps} n={n}", {"SciPy": lambda: simulated(plant, u)}
    yield Row("identified model", "eager", f"predict {size}", lambda: model.predict(u), peers)
    yield Row(
        "identified model", "eager", f"score {size}", lambda: model.score(u, y), {"SciPy": score}
    )


def our_dynamics(u, x):
    found = jc.identify_dynamics(u, x)
    return found.system.A, found.system.B, found.noise.process


def lstsq_dynamics(u, x, xp=np):
    z, n = xp.hstack([x[:-1], u]), x.shape[1]
    solution = xp.linalg.lstsq(z, x[1:])[0]
    residuals = x[1:] - z @ solution
    return solution[:n].T, solution[n:].T, residuals.T @ residuals / (len(z) - z.shape[1])


def numpy_radii(rng, u, x, samples=500):
    """The same bootstrap, with all its samples at once."""
    (A, B, covariance), n = lstsq_dynamics(u, x), x.shape[1]
    gain = np.linalg.lstsq(x[:-1], u)[0]
    own, root = u - x[:-1] @ gain, np.linalg.cholesky(covariance)
    pushes = rng.standard_normal((len(u), samples, n), np.float32) @ root.T + (own @ B.T)[:, None]
    states, loop = np.empty((len(x), samples, n), np.float32), A.T + gain @ B.T
    states[0] = x[0]
    for t, push in enumerate(pushes):
        states[t + 1] = states[t] @ loop + push
    z = np.concatenate([states[:-1], states[:-1] @ gain + own[:, None]], 2).transpose(1, 2, 0)
    misses = np.linalg.solve(z @ z.mT, z @ states[1:].swapaxes(0, 1)) - np.vstack([A.T, B.T])
    return [np.quantile(np.linalg.norm(x, 2, (1, 2)), 0.975) for x in np.split(misses, [n], 1)]


def dynamics_rows(rng, steps, n, m):
    u, x, _ = experiment(rng, steps, n, m, 1)
    size, peers = f"T={steps} n={n} m={m}", {"NumPy": lambda: lstsq_dynamics(u, x)}
    yield Row("identify_dynamics", "eager", size, lambda: our_dynamics(u, x), peers)
    ours, plain = (
        called(jax.grad(lambda u, x, fit=fit: jnp.sum(fit(u, x)[0] ** 2), (0, 1)), u, x)
        for fit in (our_dynamics, partial(lstsq_dynamics, xp=jnp))
    )
    yield Row("identify_dynamics", "grad", size, ours, {"plain JAX": plain}, 1e-2)


def dynamics_batch_rows(rng):
    u, x, _ = experiment(rng, 200, 4, 2, 1, (500,))
    peers = {
        "NumPy": lambda: each(lstsq_dynamics, u, x),
        "plain JAX": called(jax.vmap(partial(lstsq_dynamics, xp=jnp)), u, x),
    }
    ours = called(jax.vmap(our_dynamics), u, x)
    yield Row("identify_dynamics", "vmap", "500 x T=200 n=4 m=2", ours, peers)


def radii_rows(rng, steps, n, m):
    (u, x, _), key = experiment(rng, steps, n, m, 1), jax.random.key(0)
    ours, peers = lambda: jc.error_radii(u, x, key), {"NumPy": lambda: numpy_radii(rng, u, x)}
    yield Row("error_radii", "eager", f"T={steps} n={n} m={m}", ours, peers, 0.2)


def covariance_step(fit, x, u, next_x, xp=jnp):
    """The textbook recursion. Its start, a large covariance, is a weak prior."""
    (coefficients, P), z = fit, xp.concatenate([x, u])
    gain = P @ z / (1 + z @ P @ z)
    return coefficients + xp.outer(next_x - coefficients @ z, gain), P - xp.outer(gain, z @ P)


def recursive_rows(rng, way, lead, steps, n, m):
    u, x, _ = experiment(rng, steps, n, m, 1, lead)
    start = np.zeros((n, n + m), np.float32), 100 * np.eye(n + m, dtype=np.float32)

    def ours(u, x):
        rows, empty = (x[:-1], u, x[1:]), jc.RecursiveDynamics(n, m)
        system = jax.lax.scan(lambda fit, row: (fit.update(*row), None), empty, rows)[0].system
        return jnp.hstack([system.A, system.B])

    def plain(u, x):
        rows = x[:-1], u, x[1:]
        return jax.lax.scan(lambda fit, row: (covariance_step(fit, *row), None), start, rows)[0][0]

    size = f"{f'{lead[0]} x ' if lead else ''}T={steps} n={n} m={m}"
    calls = [called(jax.vmap(f) if lead else f, u, x) for f in (ours, plain)]
    yield Row("RecursiveDynamics", way, size, calls[0], {"plain JAX": calls[1]}, 1e-2)
    if not lead:
        row, fit = (x[1], u[1], x[2]), jc.RecursiveDynamics(n, m)
        peers = {"NumPy": lambda: covariance_step(start, *row, xp=np)}
        yield Row("RecursiveDynamics", "step", f"n={n}", lambda: fit.update(*row), peers, None)


def markov_rows(rng, steps, history, n, m, p):
    u, _, y = experiment(rng, steps, n, m, p)
    size = f"T={steps} L={history} m={m} p={p}"

    def theirs():
        found = control.markov(y.T, u.T, history + 1, truncate=True)
        return np.moveaxis(found.reshape(p, m, -1), 2, 0)

    def ours():
        return jc.identify_markov(u, y, history).markov

    yield Row("identify_markov", "eager", size, ours, {"python-control": theirs}, 1e-2)
    poles, (B, C) = np.linspace(-0.7, 0.9, n), map(rng.standard_normal, [(n, m), (p, n)])
    markov = np.insert(C * poles ** np.arange(history)[:, None, None] @ B, 0, 0, axis=0)
    response, half = np.moveaxis(markov, 0, 2), history // 2

    def same_poles(*systems):
        return close(*(np.sort(np.linalg.eigvals(x.A).real) for x in systems), 1e-2)

    peers = {"python-control": lambda: control.eigensys_realization(response, n, half, half)[0]}
    ours, size = partial(jc.ho_kalman, markov, n), f"L={history} n={n} m={m} p={p}"
    yield Row("ho_kalman", "eager", size, ours, peers, same_poles)


def lstsq_bilinear(u, y, history):
    """The regression alone: no error bars and no realisation."""
    past = sliding_window_view(u[:-1], history, axis=0)
    design = (u[history:, :, None, None] * past[:, None]).reshape(len(past), -1)
    solution = np.linalg.lstsq(design, y[history:])[0]
    return solution.reshape(u.shape[1], u.shape[1], history).transpose(2, 0, 1)[::-1]


def bilinear_rows(rng, lead, steps, m, history):
    u, _, y = experiment(rng, steps, 4, m, m, lead)
    y, theirs = np.sum(u * y, axis=-1), partial(lstsq_bilinear, history=history)

    def ours(u, y):
        return jc.identify_bilinear(u, y, 4, history)

    def agree(found, expected):
        return close(found.markov, expected, 1e-3)

    size = f"T={steps} m={m} L={history}"
    if lead:
        calls = called(jax.vmap(ours), u, y), {"NumPy": lambda: each(theirs, u, y)}
        yield Row("identify_bilinear", "vmap", f"{lead[0]} x {size}", *calls, agree)
    else:
        calls = partial(ours, u, y), {"NumPy": partial(theirs, u, y)}
        yield Row("identify_bilinear", "eager", size, *calls, agree)


def excitation_rows(rng, steps=100_000, m=3):
    def spherical():
        draws = rng.standard_normal((steps, m), np.float32)
        return draws / np.sqrt(np.mean(draws**2, axis=1, keepdims=True))

    def multisine():
        spectrum, lines = np.zeros((steps // 2 + 1, m), np.complex64), np.arange(1, steps // 2)
        spectrum[lines, lines % m] = np.exp(2j * np.pi * rng.random(len(lines), np.float32))
        return np.fft.irfft(spectrum * (steps * m) ** 0.5, steps, axis=0)

    peers = {
        "gaussian": lambda: rng.standard_normal((steps, m), np.float32),
        "rademacher": lambda: np.float32(2 * rng.integers(2, size=(steps, m), dtype=np.int8) - 1),
        "spherical": spherical,
        "multisine": multisine,
    }

    def same_power(*draws):
        return close(*(np.std(x, axis=0) for x in draws), 0.02)

    for name, peer in peers.items():
        ours = partial(getattr(jc.excitation, name), jax.random.key(0), steps, m)
        yield Row("excitation", "eager", f"{name} T={steps}", ours, {"NumPy": peer}, same_power)


def rows(rng):
    if _identifiers.PYTHON:
        yield from identify_rows(rng, 1000, 3, 1, 1)
        yield from identify_rows(rng, 5000, 6, 2, 3)
        yield from identify_batch_rows(rng)
    else:
        print("identify is left out: set JAXCTRL_SYSID_PYTHON to a Python with its peers.")
    yield from model_rows(rng)
    for size in (500, 3, 2), (50_000, 12, 4):
        yield from dynamics_rows(rng, *size)
    yield from dynamics_batch_rows(rng)
    for size in (300, 3, 2), (2000, 8, 3):
        yield from radii_rows(rng, *size)
    yield from recursive_rows(rng, "jit", (), 5000, 4, 2)
    yield from recursive_rows(rng, "jit", (), 2000, 20, 5)
    yield from recursive_rows(rng, "vmap", (200,), 300, 4, 2)
    for size in (1000, 20, 3, 1, 1), (10_000, 80, 6, 3, 3):
        yield from markov_rows(rng, *size)
    for size in ((), 2000, 2, 10), ((), 50_000, 3, 12), ((200,), 1000, 3, 10):
        yield from bilinear_rows(rng, *size)
    yield from excitation_rows(rng)
