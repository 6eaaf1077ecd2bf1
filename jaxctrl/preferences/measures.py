"""What a run did to a user, and to a population."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxctrl.base.errors import InputError, is_traced, is_violated
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.core.rollout import Run
from jaxctrl.linalg.least_squares import window
from jaxctrl.preferences.sampling import place_of_largest
from jaxctrl.preferences.sphere import (
    Catalogue,
    angle,
    as_catalogue,
    as_directions,
    inner,
    squared_distance,
)

_BLOCK = 2**9  # so many rows stay in a cache, and a product adds them up accurately


def regret(run: Run, catalogue: Any = None) -> Float[Array, "*users T"]:
    """The rating lost after each step, against an ideal item that is rated one.

    With a catalogue, it is lost against the item that the user would have rated highest at each
    step. The run, of one user or of a population, must have recorded states and actions.
    """
    if not isinstance(run, Run) or run.states is None or run.actions is None:
        raise InputError("run must be a rollout that recorded 'states' and 'actions'.")
    catalogue = None if catalogue is None else as_catalogue(catalogue, run.states.shape[-1])
    on_sphere = is_traced(run.final.x) or np.abs(np.linalg.norm(run.final.x, axis=-1) - 1) < 1e-3
    if is_violated(on_sphere):
        raise InputError("run must be of a user on the sphere, whose preference has length one.")
    return _regret(run.states, run.actions, catalogue)


@compiled
def _regret(states: Array, items: Array, catalogue: Catalogue | None) -> Array:
    x, best = states[..., :-1, :], states
    if catalogue is not None:
        rows = states.reshape(-1, x.shape[-1])
        choose = jax.vmap(lambda x: place_of_largest(catalogue @ x), 1)
        starts = jnp.arange(0, len(rows), _BLOCK)
        places = jax.lax.map(lambda start: choose(window(rows, start, _BLOCK)), starts)
        best = catalogue[places.ravel()[: len(rows)].reshape(states.shape[:-1])]
    # Half a squared chord is `1 - x'q`, without the rounding that piles up once q is near x.
    chords = jnp.vectorize(squared_distance, signature="(d),(d)->()")
    return jnp.cumsum(chords(x, items) - chords(x, best[..., :-1, :]), axis=-1) / 2


def drift(states: Any, reference: Any = None) -> Float[Array, "*users T"]:
    """The angle in radians from the first preference, or from `reference`, at each step.

    `states` is a run's, with time as its last axis but one. `reference` is one vector, or one for
    each user.
    """
    states = _as_stack(states, "states", "steps")
    if reference is not None:
        *users, _, d = states.shape
        shapes = dict.fromkeys([(d,), (*users, d)])
        reference = as_directions(reference, "reference", *shapes)
    return _drift(states, reference)


@compiled
def _drift(states: Array, reference: Array | None) -> Array:
    origin = states[..., 0, :] if reference is None else reference
    origin = jnp.broadcast_to(origin[..., None, :], states.shape)
    return jnp.vectorize(angle, signature="(d),(d)->()")(states, origin)


def homogenisation(preferences: Any) -> Float[Array, "*T"]:
    """The mean cosine between two users drawn with replacement.

    It is one at consensus, and zero for an even spread or two equal, opposite camps.
    `preferences` has shape (users, d), or (users, T, d) for a value at each step.
    """
    return _mean_cosine(_as_stack(preferences, "preferences", "users"))


def polarisation(preferences: Any) -> Float[Array, "*T"]:
    """The variance of the cosine between two users drawn with replacement.

    It is one for two equal, opposite camps, zero at consensus, and 1/d for an even spread.
    `preferences` has shape (users, d), or (users, T, d) for a value at each step.

    >>> print(jc.preferences.polarisation([[1, 0], [-1, 0]]))
    1.0
    """
    return _cosine_variance(_as_stack(preferences, "preferences", "users"))


@compiled
def _mean_cosine(x: Float[Array, "users *T d"]) -> Array:
    return jnp.sum(x.mean(axis=0) ** 2, axis=-1)


@compiled
def _cosine_variance(x: Float[Array, "users *T d"]) -> Array:
    """Over all pairs, in time linear in the number of users."""
    (users, *steps, d), centre = x.shape, x.mean(axis=0).reshape(-1, x.shape[-1], 1)
    size = -(-users // -(-users // _BLOCK))

    # In terms of offsets the variance is a sum of squares, so nothing cancels near consensus.
    def sums(start: Array) -> tuple[Array, Array]:
        block = jax.lax.dynamic_slice_in_dim(x.reshape(users, -1), start, size).T
        is_new = jnp.minimum(start, users - size) + jnp.arange(size) >= start
        offsets = (block.reshape(-1, d, size) - centre) * is_new[None, None]
        return offsets @ offsets.mT, jnp.sum((centre.mT @ offsets) ** 2, axis=(1, 2))

    spread, along = (x.sum(axis=0) / users for x in jax.lax.map(sums, jnp.arange(0, users, size)))
    return (jnp.sum(spread**2, axis=(1, 2)) + 2 * along).reshape(steps)


def _as_stack(value: Any, name: str, axis: str) -> Array:
    if value is None:
        raise InputError(f"{name} is None. Have the run record 'states'.")
    vectors = value if _is_normalised(value) else as_directions(value, name)
    if vectors.ndim < 2:
        raise InputError(f"{name} has shape {vectors.shape}, but needs shape ({axis}, d).")
    return vectors


def _is_normalised(value: Any) -> bool:
    """Whether it holds unit vectors already, as a run does. Looking costs far less than a copy."""
    if is_traced(value) or not isinstance(value, jax.Array):
        return False
    is_stack = value.ndim > 1 and value.shape[-1] > 1 and value.dtype in (np.float32, np.float64)
    return is_stack and value.size > 0 and bool(_have_unit_length(value))


@settled
@compiled
def _have_unit_length(vectors: Float[Array, "*batch d"]) -> Bool[Array, ""]:
    squares = jnp.vectorize(inner, signature="(d),(d)->()")(vectors, vectors)
    return jnp.all(jnp.abs(squares - 1) <= 6 * jnp.finfo(vectors.dtype).eps)
