"""Responses, norms and structure of a linear plant, beside Slycot, SciPy and NumPy."""

import itertools

import control
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.signal
import slycot

import jaxctrl as jc
from benchmarks.peers._slycot import in_ways, lyapunov, plant

ANGLES = np.geomspace(1e-2, 3, 400)


def of_system(function, *arguments):
    return lambda *matrices: function(jc.LinearSystem(*matrices), *arguments)


def by_hessenberg(A, B, C, D):
    """As python-control does it: reduce once, then solve at each frequency."""
    sizes, points = (*B.shape, len(C)), np.exp(1j * ANGLES)
    A, B, C, *_ = slycot.tb05ad(*sizes, points[0], A, B, C, job="NG")
    return np.array([slycot.tb05ad(*sizes, z, A, B, C, job="NH")[0] for z in points]) + D


def by_solves(A, B, C, D, xp=np):
    shifted = xp.exp(1j * ANGLES)[:, None, None] * xp.eye(len(A)) - A
    return C @ xp.linalg.solve(shifted, B[None] + 0j) + D


def frequencies(rng):
    def draw(n, m):
        return plant(rng, n, m)

    def chain(n, m):
        """Equal lags in series, which have no basis of modes."""
        return 0.8 * np.eye(n) + 0.2 * np.eye(n, k=1), *draw(n, m)[1:]

    def slope(response):
        return jax.grad(lambda *given: jnp.sum(jnp.abs(response(*given))))

    name, ours = "frequency_response", of_system(jc.frequency_response, ANGLES)
    peers = {"Slycot": by_hessenberg, "NumPy": by_solves}
    yield from in_ways(name, ours, peers, draw, [("eager", 6, 2), ("vmap", 4, 1, 50)])
    yield from in_ways(f"{name}: lags", ours, peers, chain, [("eager", 6, 2)])
    large = [("jit", 40, 3), ("eager", 200, 3)]
    yield from in_ways(name, ours, {"Slycot": by_hessenberg}, draw, large)
    plain = {"plain JAX": jax.jit(slope(lambda *given: by_solves(*given, jnp)))}
    yield from in_ways(name, slope(ours), plain, draw, [("grad", 20, 2)])


def h2(A, B, C, D):
    return np.sqrt(np.sum(C @ lyapunov(A, B @ B.T) * C) + np.sum(D**2))


def norms(rng):
    def draw(n, m):
        return plant(rng, n, m)

    def their_h2(A, B, C, D):
        return slycot.ab13bd("D", "H", *B.shape, len(C), *(M.copy() for M in (A, B, C, D)))

    def peak(A, B, C, D):
        sizes = *B.shape, len(C)
        return slycot.ab13dd("D", "I", "N", "D", *sizes, A, np.eye(len(A)), B, C, D)[0]

    def distance(*both):
        return jc.system_distance(jc.LinearSystem(*both[:4]), jc.LinearSystem(*both[4:]))

    def their_distance(A, B, C, D, E, F, G, H):
        return their_h2(scipy.linalg.block_diag(A, E), np.vstack([B, F]), np.hstack([C, -G]), D - H)

    cases, peers = [("vmap", 5, 2, 100), ("eager", 80, 4)], {"Slycot": their_h2, "sb03md": h2}
    yield from in_ways("norms: H2", of_system(jc.h2_norm), peers, draw, cases)
    cases = [("eager", 6, 2), ("vmap", 5, 2, 30), ("eager", 60, 4)]
    yield from in_ways("norms: H-inf", of_system(jc.hinf_norm), {"Slycot": peak}, draw, cases)
    peers, cases = {"Slycot": their_distance}, [("jit", 10, 2), ("eager", 50, 4)]
    yield from in_ways("norms: distance", distance, peers, lambda *x: draw(*x) + draw(*x), cases)


def structure(rng):
    def draw(n, m):
        return plant(rng, n, m)

    def radius(*given):
        return abs(np.asarray(jc.poles(jc.LinearSystem(*given)))[0])

    def impulse(A, B, C, D):
        later = slycot.tf01rd(*B.shape, len(C), 999, A, B, C).reshape(len(C), 999, -1)
        return np.concatenate([D[None], later.swapaxes(0, 1)])

    def dual(function):
        return lambda A, _, C, D: function(A.T, C.T)

    def gramian(A, B, *_):
        return lyapunov(A, B @ B.T)

    def staircase(A, B, *_):
        return float(slycot.ab01nd(*B.shape, A.copy(), B.copy())[2] == len(A))

    def sampled(A, B, *_):
        return jc.LinearSystem.from_continuous(A, B, dt=0.3).B

    def exponential(A, B, *_):
        generator = np.pad(np.hstack([A, B]), ((0, B.shape[1]), (0, 0)))
        return scipy.linalg.expm(0.3 * generator)[: len(A), len(A) :]

    def krylov(A, B, *_):
        return np.hstack(list(itertools.accumulate([B] + (len(A) - 1) * [A], lambda X, A: A @ X)))

    cases = [("vmap", 5, 2, 100), ("eager", 80, 4)]
    peers = {"NumPy": lambda A, *_: np.abs(np.linalg.eigvals(A)).max()}
    yield from in_ways("structure: poles", radius, peers, draw, cases[1:])
    ours = of_system(jc.controllability_matrix)
    yield from in_ways("structure: Krylov", ours, {"NumPy": krylov}, draw, cases[:1])
    ours, peers = of_system(jc.observability_matrix), {"NumPy": lambda *x: dual(krylov)(*x).T}
    yield from in_ways("structure: dual Krylov", ours, peers, draw, cases[1:])
    ours, peers = of_system(jc.controllability_gramian), {"Slycot": gramian}
    yield from in_ways("structure: Gramian", ours, peers, draw, cases[:1])
    ours, peers = of_system(jc.observability_gramian), {"Slycot": dual(gramian)}
    yield from in_ways("structure: dual Gramian", ours, peers, draw, cases[1:])
    ours = of_system(jc.markov_parameters, 1000)
    yield from in_ways("structure: Markov", ours, {"Slycot": impulse}, draw, cases)
    ours = of_system(jc.is_controllable)
    yield from in_ways("structure: rank", ours, {"Slycot": staircase}, draw, cases[:1])
    ours, peers = of_system(jc.is_observable), {"Slycot": dual(staircase)}
    yield from in_ways("structure: dual rank", ours, peers, draw, cases[1:])
    yield from in_ways("structure: sampling", sampled, {"SciPy": exponential}, draw, cases)


def conversions(rng):
    def ours(*given):
        return jc.to_scipy(jc.from_statespace(jc.to_control(jc.LinearSystem(*given)))).A

    def theirs(*given):
        return scipy.signal.StateSpace(*control.ssdata(control.ss(*given, True)), dt=True).A

    peers, cases = {"python-control": theirs}, [("eager", 20, 3)]
    yield from in_ways("conversion", ours, peers, lambda n, m: plant(rng, n, m), cases)


def rows(rng):
    jax.config.update("jax_enable_x64", True)
    for group in frequencies, norms, structure, conversions:
        yield from group(rng)
