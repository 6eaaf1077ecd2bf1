"""A and B from measured states, and how far off they may be."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxctrl.base.checks import as_count, as_key, as_positive
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.numerics import symmetric, times
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.core.system import State
from jaxctrl.identification.diagnostics import peak
from jaxctrl.identification.records import check_lengths, read_signal, working_dtype
from jaxctrl.linalg.covariance import covariance_root
from jaxctrl.linalg.dense import singular_values
from jaxctrl.linalg.least_squares import Block, Regression, regress
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.noise import GaussianNoise

NOT_EXCITED = (
    "The data do not excite the plant: a state or an input is a combination of the others. That "
    "happens under pure feedback, under a constant or a sinusoid without noise, and when one "
    "growing mode swamps the rest. Add independent noise to the inputs, and record an unstable "
    "plant in short experiments."
)
# Bootstrap records are simulated in batches of about this many steps.
_BATCH_STEPS = 2**18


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


def least_independence(dtype: Any) -> float:
    """Below this, a regressor cannot be told from the rounding of the others."""
    return float(jnp.finfo(dtype).eps ** 0.65)


@settled
def identify_dynamics(inputs: Any, states: Any, *, dt: Any = None) -> DynamicsEstimate:
    """Fit `x' = A x + B u + w` by least squares. The plant may be unstable or under feedback.

    Args:
        inputs: a (T, m) array, a (N, T, m) array of N trajectories, or a list of trajectories.
        states: likewise, with T + 1 rows each, as a rollout records them.
        dt: the sample time; by default the step of a pandas time index, in seconds.

    Raises:
        InputError: the data do not determine A and B. NaN under a transformation.
    """
    data, step = _read(inputs, states)
    (A, B, covariance), excited = _estimate(data)
    A, B, covariance = checked((A, B, covariance), excited, InputError(NOT_EXCITED))
    return DynamicsEstimate(
        LinearSystem(A, B, dt=step if dt is None else dt), GaussianNoise(covariance)
    )


@settled
def error_radii(
    inputs: Any, states: Any, key: PRNGKeyArray, *, confidence: Any = 0.95, samples: int = 500
) -> ErrorRadii:
    """Radii around `identify_dynamics`'s A and B that hold the true pair with this confidence.

    It is a parametric bootstrap: simulate the estimate from the same first states with fresh
    Gaussian noise, refit, and take quantiles of the errors. What the inputs owe to the state is
    fed back, and the rest is replayed, so a record taken under feedback stays bounded.
    """
    data, _ = _read(inputs, states)
    confidence = as_positive(confidence, "confidence")
    confidence = checked(confidence, confidence < 1, InputError("confidence must be below 1."))
    if len(data.x) < 2 * (unknowns := data.x.shape[1] + data.u.shape[1]):
        raise InputError(f"Too few samples to measure the noise: record {2 * unknowns} steps.")
    radii, excited = _bootstrap(
        data, as_key(key), confidence, as_count(samples, "samples", least=20)
    )
    return checked(radii, excited, InputError(NOT_EXCITED))


def _read(inputs: Any, states: Any) -> tuple[_Transitions, float | None]:
    u = read_signal(inputs, "inputs")
    x = read_signal(states, "states", several=len(u.lengths) > 1)
    check_lengths(u, x, "states", extra=1)
    if len(u.values) < u.width + x.width:
        raise InputError(
            f"Too few samples: {x.width} states and {u.width} inputs need {x.width + u.width} "
            f"steps, and there are {len(u.values)}. Record more. Time is the first axis."
        )
    dtype, later = working_dtype(u, x), np.flatnonzero(x.ages)
    values = x.values.astype(dtype)
    data = _Transitions(values[later - 1], u.values.astype(dtype), values[later], u.ages == 0)
    return data, x.dt or u.dt


def _regress(regressors: Array, targets: Array) -> Regression:
    """In units that keep every square within range. Only the root is left in them."""
    z_unit, y_unit = peak(regressors, 0), peak(targets, 0)

    def rows(start: Array, size: int) -> Block:
        index = start + jnp.arange(size)
        z, y = (x.at[index].get(mode="fill", fill_value=0) for x in (regressors, targets))
        return Block(jnp.ones((1, size), z.dtype), (z / z_unit).T, (y / y_unit).T)

    found = regress(rows, len(targets), len(targets))
    return found._replace(
        coefficients=found.coefficients * y_unit.T / z_unit,
        residual_covariance=found.residual_covariance * y_unit.T * y_unit,
    )


@compiled
def _estimate(data: _Transitions) -> tuple[tuple[Array, Array, Array], Array]:
    found = _regress(jnp.hstack([data.x, data.u]), data.next_x)
    A, B = jnp.split(found.coefficients, [data.x.shape[1]], axis=1)
    excited = found.independence > least_independence(A.dtype)
    return (A, B, symmetric(found.residual_covariance)), excited


@compiled
def _bootstrap(
    data: _Transitions, key: PRNGKeyArray, confidence: Array, samples: int
) -> tuple[ErrorRadii, Array]:
    (A, B, covariance), excited = _estimate(data)
    root, gain = covariance_root(covariance), _regress(data.x, data.u).coefficients
    replayed = data.u - data.x @ gain.T

    def errors(key: PRNGKeyArray) -> Array:
        def step(x: State, row: tuple) -> tuple[State, tuple]:
            logged, opens, own, w = row
            x = jnp.where(opens, logged, x)
            u = times(gain, x) + own
            return (next_x := times(A, x) + times(B, u) + w), (x, u, next_x)

        noise = jax.random.normal(key, data.x.shape, A.dtype) @ root.T
        _, (x, u, next_x) = jax.lax.scan(step, data.x[0], (data.x, data.opens, replayed, noise))
        (other_A, other_B, _), _ = _estimate(_Transitions(x, u, next_x, data.opens))
        return jnp.stack([singular_values(miss)[0] for miss in (other_A - A, other_B - B)])

    batch = max(1, _BATCH_STEPS // len(data.x))
    batches = -(-samples // batch)
    keys = jax.random.split(key, (batches, -(-samples // batches)))
    found = jax.lax.map(jax.vmap(errors), keys).reshape(-1, 2)
    # Each radius takes half of the risk, so that both hold together.
    radii = jnp.quantile(found, ((1 + confidence) / 2).astype(A.dtype), axis=0)
    return ErrorRadii(*radii), excited & jnp.isfinite(radii).all()
