"""Frequency responses and system norms."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

from jaxctrl.analysis.structure import controllability_gramian
from jaxctrl.base.checks import as_array
from jaxctrl.base.errors import InputError, StabilityError, checked, is_violated
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import compiled, precise, settled
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.balance import balanced_units
from jaxctrl.linalg.dense import inverse, solve
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant

Matrices = tuple[Array, Array, Array, Array]

# Responses are found in batches of about this many matrix entries.
_BATCH_ENTRIES = 2**16
_MOST_LEVELS = 30
_UNSTABLE = "The plant has a pole on or outside the unit circle, so its norm is infinite."


@settled
def frequency_response(system: LinearSystem, frequencies: Any) -> Complex[Array, "*k p m"]:
    """`C (z I - A)^-1 B + D` at `z = exp(i frequency dt)`, for one frequency or a list of them.

    Frequencies are in radians per unit of time, as in python-control; a step, if there is no `dt`.

    Raises:
        InputError: a frequency falls on a pole. That response is not finite under a transformation.
    """
    frequencies = as_array(frequencies, "frequencies", (), ("k",))
    response = _responses(as_time_invariant(system), frequencies)
    if is_violated(finite := jnp.isfinite(response).all(axis=(-2, -1))):
        raise InputError(f"The response is infinite at {frequencies[~finite]}: a pole lies there.")
    return response


@compiled
def _responses(system: LinearSystem, frequencies: Array) -> Array:
    matrices = _balanced(system)
    angles = (frequencies * (1 if system.dt is None else system.dt)).astype(system.A.dtype)
    batch = max(1, _BATCH_ENTRIES // system.A.size)
    responses = jax.lax.map(lambda x: _response(matrices, x), angles.ravel(), batch_size=batch)
    return responses.reshape(*angles.shape, *system.D.shape)


def _balanced(system: LinearSystem) -> Matrices:
    A, B, C = system.A, system.B, system.C
    units = balanced_units(A, jnp.sum(B**2, axis=1), jnp.sum(C**2, axis=0))[None]
    return A * units / units.T, B / units.T, C * units, system.D


def _response(matrices: Matrices, angle: Scalar) -> Complex[Array, "p m"]:
    A, B, C, D = matrices
    identity = jnp.eye(len(A), dtype=A.dtype)
    # Taking the identity out first keeps the digits of a finely sampled plant.
    shifted = jnp.expm1(1j * angle) * identity - (A - identity)
    return C @ jnp.linalg.solve(shifted, B.astype(shifted.dtype)) + D


@settled
@precise
def h2_norm(system: LinearSystem) -> Scalar:
    """The root of the impulse response's energy: the output's deviation under unit white noise.

    Raises:
        StabilityError: the plant is not stable. NaN under a transformation.
    """
    gramian = controllability_gramian(system)
    energy = jnp.sum(system.C @ gramian * system.C) + jnp.sum(system.D**2)
    return energy * inverse_root(energy)


@settled
def hinf_norm(system: LinearSystem) -> Scalar:
    """The largest singular value of the frequency response, at its peak. It does not run on TPUs.

    The search is Bruinsma and Steinbuch's, so a narrow peak cannot slip between samples.

    Raises:
        StabilityError: the plant is not stable. NaN under a transformation.
    """
    if as_time_invariant(system).D.size == 0:
        raise InputError("system has no inputs, so it has no gain. Give it a B.")
    return checked(*_stable_peak(system), StabilityError(_UNSTABLE))


@compiled
def _stable_peak(system: LinearSystem) -> tuple[Scalar, Array]:
    matrices = _balanced(system)
    radius = jnp.abs(jnp.linalg.eigvals(jax.lax.stop_gradient(matrices[0]))).max()
    return _peak(matrices), radius < 1 - 8 * jnp.finfo(radius.dtype).eps


def _gain(matrices: Matrices, angle: Scalar) -> Scalar:
    return jnp.linalg.svdvals(_response(matrices, angle))[0]


@jax.custom_jvp
def _peak(matrices: Matrices) -> Scalar:
    return _gain(matrices, _peak_angle(matrices))


@_peak.defjvp
@precise
def _(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[Scalar, Scalar]:
    # The peak's own movement matters only to higher derivatives.
    slope = jax.grad(_gain, 1)
    found = _peak_angle(jax.lax.stop_gradient(*primals))
    angle = jax.lax.custom_root(
        lambda angle: slope(*primals, angle),
        found,
        lambda _, x: x,
        lambda f, y: y / f(jnp.ones_like(y)),
    )
    return jax.jvp(lambda matrices: _gain(matrices, angle), primals, tangents)


def _peak_angle(matrices: Matrices) -> Scalar:
    """Find where the gain crosses the best so far, and look between those crossings for better."""
    A = matrices[0]
    eps = jnp.finfo(A.dtype).eps

    def best_of(angles: Array, count: Any, best: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        def consider(k: Array, best: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            gain = _gain(matrices, angles[k])
            return jnp.maximum(gain, best[0]), jnp.where(gain > best[0], angles[k], best[1])

        return jax.lax.fori_loop(0, count, consider, best)

    def climb(carry: tuple) -> tuple:
        rounds, _, best = carry
        level = best[0] * (1 + eps**0.75)
        crossings = jnp.sort(jnp.append(_crossings(matrices, level), ends))
        between = (crossings[1:] + crossings[:-1]) / 2
        return rounds + 1, level, best_of(between, jnp.isfinite(between).sum(), best)

    # Start from the ends, a spread of angles, and the poles that ring longest.
    poles, ends = jnp.linalg.eigvals(A), jnp.array([0, jnp.pi], A.dtype)
    ringing = jnp.abs(jnp.angle(poles))[jnp.argsort(-jnp.abs(poles))[:8]]
    first, zero = (
        jnp.concatenate([ends, jnp.geomspace(0.01, 2, 4, dtype=A.dtype), ringing]),
        ends[0],
    )
    start = 0, zero, best_of(first, len(first), (zero, zero))
    return jax.lax.while_loop(lambda c: (c[0] < _MOST_LEVELS) & (c[2][0] > c[1]), climb, start)[2][
        1
    ]


def _crossings(matrices: Matrices, level: Scalar) -> Float[Array, " 2*n"]:
    """The angles at which a singular value may equal `level`, padded with infinity."""
    A, B, C, D = matrices
    identity = jnp.eye(len(A), dtype=A.dtype)
    # The bilinear map takes the unit circle to the imaginary axis, where a Hamiltonian has them.
    resolvent = inverse(A + identity)
    A, D = resolvent @ (A - identity), (D - C @ resolvent @ B) / level
    B, C = (2 / level) ** 0.5 * resolvent @ B, (2 / level) ** 0.5 * C @ resolvent
    gain = solve(jnp.eye(B.shape[1], dtype=A.dtype) - D.T @ D, jnp.hstack([D.T @ C, B.T]))
    free = jnp.block([[A, 0 * A], [-C.T @ C, -A.T]])
    values = jnp.linalg.eigvals(free + jnp.vstack([B, -C.T @ D]) @ gain)
    # A false crossing costs only time, so the test is generous.
    near = jnp.abs(values.real) <= jnp.finfo(A.dtype).eps ** 0.25 * values.imag
    return jnp.where(near, 2 * jnp.arctan(values.imag), jnp.inf)
