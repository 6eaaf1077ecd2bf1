"""Frequency responses and system norms."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from jaxctrl.base.checks import read_array
from jaxctrl.base.errors import InputError, is_violated, nan_unless
from jaxctrl.base.numerics import ratio
from jaxctrl.base.tracing import choose, compiled, precise, settled
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.accuracy import Error, accurate
from jaxctrl.linalg.balance import balanced
from jaxctrl.linalg.dense import eigenvalues, inverse, product, singular_values, solve
from jaxctrl.linalg.energy import response_norm
from jaxctrl.linalg.implicit import as_root
from jaxctrl.linalg.lyapunov import explain_divergence
from jaxctrl.linalg.resolvent import resolvent, resolvent_at
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant

# `A - I`, B, C and D. Taking the identity out keeps the digits of a finely sampled plant.
Matrices = tuple[Array, Array, Array, Array]

_MOST_LEVELS, _MOST_PARABOLAS, _RINGING = 30, 12, 4
_BROAD = 0.05  # the width, in radians, that a peak is given when no pole suggests one
_TOLERANCE = 0.02  # for a bound on a peak's error that lets every rounding add up


@settled
def frequency_response(system: LinearSystem, frequencies: Any) -> Complex[Array, "*k p m"]:
    """`C (z I - A)^-1 B + D` at `z = exp(i frequency dt)`.

    Args:
        system: a plant with constant matrices.
        frequencies: one, or a list of k. They are in radians per unit of time, as in
            python-control, or per step if the plant has no `dt`.

    Raises:
        InputError: a frequency falls on a pole. That response is not finite under a transformation.
    """
    frequencies = read_array(frequencies, "frequencies", (), ("k",))
    response, finite = _responses(as_time_invariant(system), frequencies)
    if is_violated(finite):
        on_poles = np.asarray(frequencies)[~np.asarray(finite)]
        raise InputError(f"The response is infinite at frequencies {on_poles}: a pole lies there.")
    return response


@compiled
def _responses(system: LinearSystem, frequencies: Array) -> tuple[Array, Bool[Array, "*k"]]:
    A, B, C, D = _balanced(system)
    angles = (frequencies * (1 if system.dt is None else system.dt)).astype(A.dtype)
    responses = resolvent(A, B, C, jnp.expm1(1j * angles.ravel())) + D[None]
    responses = responses.reshape(*angles.shape, *D.shape)
    return responses, jnp.isfinite(responses).all(axis=(-2, -1))


def _balanced(system: LinearSystem) -> Matrices:
    A, B, C = balanced(system.A, system.B, system.C)
    return A - jnp.eye(len(A), dtype=A.dtype), B, C, system.D


@settled
def h2_norm(system: LinearSystem) -> Scalar:
    """The root of the impulse response's energy: the output's deviation under unit white noise.

    Raises:
        StabilityError: the plant is not stable. NaN under a transformation.
        PrecisionError: a pole is too near the unit circle for this dtype.
    """
    system = as_time_invariant(system)
    found = _response_norm(system.A, system.B, system.C, system.D)
    return accurate(*found, lambda: explain_divergence(system.A))


_response_norm = compiled(response_norm)


@settled
def hinf_norm(system: LinearSystem) -> Scalar:
    """The largest singular value of the frequency response, at its peak. It does not run on TPUs.

    The search is Bruinsma and Steinbuch's, so a narrow peak cannot slip between samples.

    Raises:
        StabilityError: the plant is not stable. NaN under a transformation.
        PrecisionError: rounding in this dtype could spoil the second digit.
    """
    if as_time_invariant(system).D.size == 0:
        raise InputError("system has no inputs, so it has no gain. Give it a B.")
    return accurate(*_stable_peak(system), lambda: explain_divergence(system.A), _TOLERANCE)


class _Point(NamedTuple):
    gain: Scalar
    angle: Scalar
    width: Scalar  # a guess at that of the peak that it is on


@compiled
def _stable_peak(system: LinearSystem) -> tuple[Scalar, Error]:
    fixed = jax.lax.stop_gradient(matrices := _balanced(system))
    poles = eigenvalues(fixed[0]) + 1
    stable = jnp.abs(poles).max() < 1 - 8 * jnp.finfo(system.A.dtype).eps
    summit = _summit(fixed, poles)
    return _peak(matrices, summit), nan_unless(stable, _rounding_at(fixed, summit))


def _rounding_at(matrices: Matrices, point: _Point) -> Error:
    """How far a rounding of each entry of `z I - A` could move the gain, as a share of it."""
    (A, B, C, _), eps = matrices, jnp.finfo(point.gain.dtype).eps
    shifted = jnp.expm1(1j * point.angle) * jnp.eye(len(A), dtype=A.dtype) - A
    inverted = inverse(shifted)
    left, right = jnp.abs(product(C, inverted)), jnp.abs(product(inverted, B))
    # A difference of equal plants has no digits to keep, so it is judged by the size of its terms.
    floor = eps**0.5 * product(jnp.abs(C), right).max()
    return ratio(eps / 2 * product(left, jnp.abs(shifted), right).max(), point.gain + floor)


def _gain(matrices: Matrices, angle: Scalar) -> Scalar:
    A, B, C, D = matrices
    response = resolvent_at(A, B, C, jnp.expm1(1j * angle)) + D
    return jnp.abs(response[0, 0]) if D.size == 1 else singular_values(response)[0]


@jax.custom_jvp
def _peak(matrices: Matrices, summit: _Point) -> Scalar:
    return summit.gain


@_peak.defjvp
@precise
def _(primals: tuple[Matrices, _Point], tangents: tuple[Matrices, _Point]) -> tuple[Scalar, Scalar]:
    # The peak's own movement matters only to higher derivatives.
    matrices, summit = primals
    angle = as_root(lambda angle: jax.grad(_gain, 1)(matrices, angle), summit.angle)
    return jax.jvp(lambda matrices: _gain(matrices, angle), (matrices,), tangents[:1])


def _summit(matrices: Matrices, poles: Complex[Array, " n"]) -> _Point:
    """Climb a peak, find where the gain crosses its height, and look between there for higher."""
    dtype = matrices[0].dtype
    ends, eps = jnp.array([0, jnp.pi], dtype), jnp.finfo(dtype).eps
    at_ends, margin = jax.lax.map(lambda angle: _gain(matrices, angle), ends), eps**0.75

    def best_of(angles: Array, widths: Array, count: Any, best: _Point) -> _Point:
        def consider(k: Array, best: _Point) -> _Point:
            point = _Point(_gain(matrices, angles[k]), angles[k], widths[k])
            return jax.tree.map(lambda a, b: jnp.where(point.gain <= best.gain, b, a), point, best)

        return jax.lax.fori_loop(0, count, consider, best)

    def search(carry: tuple[Any, Scalar, _Point]) -> tuple[Any, Scalar, _Point]:
        best = _climb(matrices, carry[2], margin)
        level = jnp.maximum(best.gain * (1 + margin), at_ends.min() * (1 + eps**0.5))
        crossings = jnp.sort(jnp.append(_crossings(matrices, level, at_ends), ends))
        between, widths = (crossings[1:] + crossings[:-1]) / 2, jnp.diff(crossings) / 4
        return carry[0] + 1, level, best_of(between, widths, jnp.isfinite(between).sum(), best)

    def unfinished(carry: tuple[Any, Scalar, _Point]) -> Bool[Array, ""]:
        return (carry[0] < _MOST_LEVELS) & (carry[2].gain > carry[1])

    # Start from the poles that ring longest, the ends, and two angles where a zero is unlikely.
    ringing = poles[jnp.argsort(jnp.where(poles.imag < 0, 0, -jnp.abs(poles)))[:_RINGING]]
    angles = jnp.concatenate([jnp.abs(jnp.angle(ringing)), jnp.array([0.07, 1.9], dtype)])
    widths = jnp.pad((1 - jnp.abs(ringing)) / 2, (0, 2), constant_values=_BROAD)
    higher_end = _Point(at_ends.max(), ends[jnp.argmax(at_ends)], widths[-1])
    first = best_of(angles, widths, len(angles), higher_end)
    return jax.lax.while_loop(unfinished, search, (0, ends[0], first))[2]


def _climb(matrices: Matrices, start: _Point, margin: Any) -> _Point:
    """Fit parabolas to `1 / gain^2`, which is one near a resonance. It saves costly crossings."""

    def step(carry: tuple) -> tuple:
        count, angles, gains, trial, _ = carry
        gain = _gain(matrices, trial)
        replaced = (jnp.arange(3) == jnp.argmin(gains)) & (gain > gains)
        angles, gains = jnp.where(replaced, trial, angles), jnp.where(replaced, gain, gains)
        slopes = jnp.diff((start.gain / gains) ** 2) / jnp.diff(angles)
        curvature = (slopes[1] - slopes[0]) / (angles[2] - angles[0])
        vertex = (angles[0] + angles[1] - ratio(slopes[0], curvature)) / 2
        promise = curvature * (vertex - angles[jnp.argmax(gains)]) ** 2
        trial = jnp.where(count == 0, start.angle + start.width, vertex)
        worthwhile = replaced.any() & (promise > margin / 8)
        return count + 1, angles, gains, trial, (count == 0) | worthwhile

    gains = jnp.pad(start.gain[None], (0, 2))
    first = 0, jnp.full(3, start.angle), gains, start.angle - start.width, jnp.bool_(True)
    _, angles, gains, *_ = jax.lax.while_loop(
        lambda carry: (carry[0] < _MOST_PARABOLAS) & carry[-1], step, first
    )
    return _Point(gains.max(), angles[jnp.argmax(gains)], start.width)


def _crossings(matrices: Matrices, level: Scalar, at_ends: Array) -> Float[Array, " 2*n"]:
    """The angles at which a singular value may equal `level`, padded with infinity."""
    A, B, C, D = matrices
    # The bilinear map takes the unit circle to the imaginary axis, where a Hamiltonian has them.
    # It is singular if the gain at z = -1 is the level, so z changes sign if that end is higher.
    mirrored, plus = at_ends[1] > at_ends[0], A + 2 * jnp.eye(len(A), dtype=A.dtype)
    A, plus, C = choose(mirrored, (-plus, -A, -C), (A, plus, C))
    mapped = inverse(plus)
    A, D = product(mapped, A), (D - product(C, mapped, B)) / level
    B, C = (2 / level) ** 0.5 * product(mapped, B), (2 / level) ** 0.5 * product(C, mapped)
    slack = jnp.eye(B.shape[1], dtype=A.dtype) - product(D.T, D)
    gain = solve(slack, jnp.hstack([product(D.T, C), B.T]))
    free = jnp.block([[A, 0 * A], [-product(C.T, C), -A.T]])
    values = eigenvalues(free + product(jnp.vstack([B, -product(C.T, D)]), gain))
    # A false crossing costs only time, so the test is generous, and more so with both ends high.
    eps, room = jnp.finfo(A.dtype).eps, 1 - at_ends.min() / level
    near = jnp.abs(values.real) <= (eps**0.25 + eps**0.5 / room) * values.imag
    angles = 2 * jnp.arctan(values.imag)
    return jnp.where(near, jnp.where(mirrored, jnp.pi - angles, angles), jnp.inf)
