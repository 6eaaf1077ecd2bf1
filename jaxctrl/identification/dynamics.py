"""A and B from measured states, and how far off they may be."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxctrl.base.checks import as_count, as_key, as_positive
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.numerics import peak, symmetric
from jaxctrl.base.tracing import compiled, precise, settled
from jaxctrl.identification.records import check_lengths, read_signal, working_dtype
from jaxctrl.linalg.covariance import covariance_root
from jaxctrl.linalg.dense import cholesky_turn, product, singular_values, solve
from jaxctrl.linalg.least_squares import Block, is_determined, regress, window
from jaxctrl.models.draws import normal
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.noise import GaussianNoise

_STRETCH = 8  # steps whose terms join the sums in one pass over them
NOT_EXCITED = (
    "The data do not excite the plant: a state or an input is a combination of the others. That "
    "happens under pure feedback, under a constant or a sinusoid without noise, and when one "
    "growing mode swamps the rest. Add independent noise to the inputs, and record an unstable "
    "plant in short experiments."
)


class DynamicsEstimate(eqx.Module):
    """The plant, whose state is seen, and the process noise that its residuals show."""

    system: LinearSystem
    noise: GaussianNoise


class ErrorRadii(NamedTuple):
    """Bounds on the spectral norms of the errors in A and in B."""

    A: Float[Array, ""]
    B: Float[Array, ""]


class _Transitions(NamedTuple):
    x: Float[Array, "T n"]
    u: Float[Array, "T m"]
    next_x: Float[Array, "T n"]
    opens: Bool[Array, " T"]  # whether an experiment begins here


@settled
def identify_dynamics(inputs: Any, states: Any, *, dt: Any = None) -> DynamicsEstimate:
    """Fit `x' = A x + B u + w` by least squares. The plant may be unstable or under feedback.

    Args:
        inputs: a (T, m) array, a (N, T, m) array of N trajectories, or a list of trajectories.
        states: likewise, with T + 1 rows each, as a rollout records them.
        dt: the sample time; by default the step of a pandas time index, in seconds.

    Raises:
        InputError: the data do not determine A and B. NaN under a transformation.

    >>> print(jc.identify_dynamics([1, 0, 2], [0, 2, 1, 4.5]).system.A.round(3))
    [[0.5]]
    """
    data, step = _read(inputs, states)
    found = checked(*_estimate(data), InputError(NOT_EXCITED))
    if (dt := step if dt is None else dt) is None:
        return found
    return DynamicsEstimate(LinearSystem(found.system.A, found.system.B, dt=dt), found.noise)


@settled
def error_radii(
    inputs: Any, states: Any, key: PRNGKeyArray, *, confidence: Any = 0.95, samples: int = 500
) -> ErrorRadii:
    """Radii around `identify_dynamics`'s A and B that hold the true pair with this confidence.

    It is a parametric bootstrap: simulate the estimate from the same first states with fresh
    Gaussian noise, refit, and take quantiles of the errors. What the inputs owe to the state is
    fed back, and the rest is replayed, so a record taken under feedback stays bounded.

    Args:
        inputs: as for `identify_dynamics`.
        states: likewise.
        key: seeds the simulated noise.
        confidence: the chance that both radii hold.
        samples: how many records to simulate. Too few to show that chance are refused.

    Raises:
        InputError: the data do not determine A and B. NaN under a transformation.
    """
    data, _ = _read(inputs, states)
    confidence, samples = as_positive(confidence, "confidence"), as_count(samples, "samples", 20)
    error = InputError(
        f"confidence must be below 1, and at most {1 - 2 / samples:.4g} for {samples} samples. "
        "Lower it or raise samples."
    )
    confidence = checked(confidence, confidence <= 1 - 2 / samples, error)
    if len(data.x) < 2 * (unknowns := data.x.shape[1] + data.u.shape[1]):
        raise InputError(
            f"Too few samples in states to measure the noise: record {2 * unknowns} steps."
        )
    return checked(*_bootstrap(data, as_key(key), confidence, samples), InputError(NOT_EXCITED))


def _read(inputs: Any, states: Any) -> tuple[_Transitions, float | None]:
    u = read_signal(inputs, "inputs")
    x = read_signal(states, "states", several=len(u.lengths) > 1)
    check_lengths(u, x, "states", extra=1)
    if len(u.values) < u.width + x.width:
        raise InputError(
            f"Too few samples: {x.width} states and {u.width} inputs need {x.width + u.width} "
            f"steps, and there are {len(u.values)}. Record more. Time is the first axis."
        )
    dtype, rows = working_dtype(u, x), np.s_[:-1, 1:]
    if len(x.lengths) > 1:
        rows = (later := np.flatnonzero(x.ages)) - 1, later
    inputs, states = (signal.values.astype(dtype, copy=False) for signal in (u, x))
    return _Transitions(states[rows[0]], inputs, states[rows[1]], u.ages == 0), x.dt or u.dt


class _Fit(NamedTuple):
    """The parts of a `Regression` that are needed here."""

    coefficients: Float[Array, "q d"]
    root: Float[Array, "d d"]
    residual_covariance: Float[Array, "q q"]
    independence: Float[Array, ""]


@jax.custom_jvp
def _regress(regressors: Float[Array, "T d"], targets: Float[Array, "T q"]) -> _Fit:
    """It works in units that keep every square within range."""
    z_unit, y_unit = peak(regressors, 0), peak(targets, 0)

    def rows(start: Array, size: int) -> Block:
        z, y = (window(x, start, size) for x in (regressors, targets))
        return Block(jnp.ones((1, size), z.dtype), z / z_unit.T, y / y_unit.T)

    found = regress(rows, len(targets), len(targets))
    covariance = symmetric(found.residual_covariance * y_unit.T * y_unit)
    coefficients = found.coefficients * y_unit.T / z_unit
    return _Fit(coefficients, found.root / z_unit, covariance, found.independence)


@_regress.defjvp
@precise
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[_Fit, _Fit]:
    """From the normal equations, in one pass where the solver takes two or three."""
    (z, y), (dz, dy) = primals, tangents
    theta, root, _, independence = found = _regress(z, y)
    residuals, moved, whitened = y - z @ theta.T, dy - dz @ theta.T, z @ root.T
    pull = moved.T @ whitened + residuals.T @ dz @ root.T
    identity = jnp.eye(len(root), dtype=root.dtype)
    pull @= 2 * identity - whitened.T @ whitened  # a round of refinement, as the root has a shift
    turn = cholesky_turn(identity, 2 * whitened.T @ dz @ root.T)
    spread = symmetric(2 * residuals.T @ moved) / max(len(z) - len(root), 1)
    return found, _Fit(pull @ root, -turn @ root, spread, jnp.zeros_like(independence))


@compiled
def _estimate(data: _Transitions) -> tuple[DynamicsEstimate, Bool[Array, ""]]:
    found = _regress(jnp.hstack([data.x, data.u]), data.next_x)
    system = LinearSystem(*jnp.split(found.coefficients, [data.x.shape[1]], axis=1))
    estimate = DynamicsEstimate(system, GaussianNoise(found.residual_covariance))
    return estimate, is_determined(found.independence)


@compiled
def _bootstrap(
    data: _Transitions, key: PRNGKeyArray, confidence: Array, samples: int
) -> tuple[ErrorRadii, Bool[Array, ""]]:
    """A refit's error is the regression of its own noise, so only those sums are kept."""
    found, (steps, n) = _regress(jnp.hstack([data.x, data.u]), data.next_x), data.x.shape
    spread, gain = covariance_root(found.residual_covariance), _regress(data.x, data.u).coefficients
    k, dtype = len(found.root), spread.dtype

    def step(carry: tuple[Array, Array], row: tuple) -> tuple[tuple[Array, Array], Array]:
        (x, draws), (t, logged, opens, own) = carry, row  # the samples are the last axis
        x = jnp.where(opens, logged[:, None], x)
        z, draws = jnp.vstack([x, gain @ x + own[:, None]]), draws.reshape(x.shape)
        # Carried, the draws are made once and in one flat pass.
        carry = found.coefficients @ z + spread @ draws, normal(key, t + 1, draws.ravel())
        # The regressors are whitened, so that the normal equations lose no digits.
        return carry, jnp.vstack([found.root @ z, draws]) * (t < steps)

    def stretch(carry: tuple[tuple, Array], rows: tuple) -> tuple[tuple, None]:
        state, terms = jax.lax.scan(step, carry[0], rows)
        return (state, carry[1] + sum(term[:k, None] * term[None] for term in terms)), None

    def errors(sums: Float[Array, "k k+n"]) -> Float[Array, "2"]:
        miss = product(spread, solve(sums[:, :k], sums[:, k:]).T, found.root)
        return jnp.stack([singular_values(part)[0] for part in (miss[:, :n], miss[:, n:])])

    times = jnp.arange(steps + -steps % _STRETCH).reshape(-1, _STRETCH)
    rows = times, *(x[times] for x in (data.x, data.opens, data.u - data.x @ gain.T))
    x, sums = jnp.zeros((n, samples), dtype), jnp.zeros((k, k + n, samples), dtype)
    start = (x, normal(key, jnp.int32(0), x.ravel())), sums
    misses = jax.vmap(errors, 2)(jax.lax.scan(stretch, start, rows)[0][1])
    # Each radius takes half of the risk, so that both hold together.
    radii = jnp.quantile(misses, ((1 + confidence) / 2).astype(dtype), axis=0)
    return ErrorRadii(*radii), is_determined(found.independence) & jnp.isfinite(radii).all()
