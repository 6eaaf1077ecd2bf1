"""What a run did to a user, and to a population."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.errors import InputError, is_violated
from jaxctrl.base.tracing import compiled
from jaxctrl.core.rollout import Run
from jaxctrl.preferences.recommenders import favourite
from jaxctrl.preferences.sphere import Catalogue, angle, as_catalogue, as_directions


def regret(run: Run, catalogue: Any = None) -> Float[Array, "*users T"]:
    """The rating lost after each step, against an ideal item that is rated one.

    With a catalogue, it is lost against the item that the user would have rated highest at each
    step. The run, of one user or of a population, must have recorded states and actions.
    """
    if not isinstance(run, Run) or run.states is None or run.actions is None:
        raise InputError("run must be a rollout that recorded 'states' and 'actions'.")
    catalogue = None if catalogue is None else as_catalogue(catalogue, run.states.shape[-1])
    on_sphere = jnp.abs(jnp.linalg.norm(run.final.x, axis=-1) - 1) < 1e-3
    if is_violated(on_sphere):
        raise InputError("run must be of a user on the sphere, whose preference has length one.")
    return _regret(run.states, run.actions, catalogue)


@compiled
def _regret(states: Array, items: Array, catalogue: Catalogue | None) -> Array:
    x = states[..., :-1, :]
    best = x
    if catalogue is not None:
        best = jnp.vectorize(favourite, excluded={0}, signature="(d)->(d)")(catalogue, x)
    # Half a squared chord is `1 - x'q`, without the rounding that would pile up once q is near x.
    return jnp.cumsum(((x - items) ** 2 - (x - best) ** 2).sum(axis=-1) / 2, axis=-1)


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
    return angle(states, jnp.broadcast_to(origin[..., None, :], states.shape))


def homogenisation(preferences: Any) -> Float[Array, "*T"]:
    """The mean cosine between two users drawn with replacement.

    It is one at consensus, and zero for an even spread or two equal, opposite camps.
    `preferences` has shape (users, d), or (users, T, d) for a value at each step.
    """
    return _cosine_moments(_as_stack(preferences, "preferences", "users"))[0]


def polarisation(preferences: Any) -> Float[Array, "*T"]:
    """The variance of the cosine between two users drawn with replacement.

    It is one for two equal, opposite camps, zero at consensus, and 1/d for an even spread.
    `preferences` has shape (users, d), or (users, T, d) for a value at each step.
    """
    return _cosine_moments(_as_stack(preferences, "preferences", "users"))[1]


@compiled
def _cosine_moments(x: Float[Array, "users *T d"]) -> tuple[Array, Array]:
    """The mean and the variance over all pairs, in time linear in the number of users."""
    centre = x.mean(axis=0)
    offsets = x - centre[None]
    # A row of the covariance at a time, since a matrix product adds many users up less accurately.
    spread = jax.lax.map(
        lambda column: (column[..., None] * offsets).mean(axis=0), jnp.moveaxis(offsets, -1, 0)
    )
    # In terms of offsets the variance is a sum of squares, so nothing cancels near consensus.
    along = ((offsets * centre[None]).sum(axis=-1) ** 2).mean(axis=0)
    return (centre**2).sum(axis=-1), (spread**2).sum(axis=(0, -1)) + 2 * along


def _as_stack(value: Any, name: str, axis: str) -> Array:
    if value is None:
        raise InputError(f"{name} is None. Have the run record 'states'.")
    vectors = as_directions(value, name)
    if vectors.ndim < 2:
        raise InputError(f"{name} has shape {vectors.shape}, but needs shape ({axis}, d).")
    return vectors
