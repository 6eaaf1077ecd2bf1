"""Users whose preferences move on the sphere as they are shown items."""

import abc
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_positive
from jaxctrl.base.errors import InputError
from jaxctrl.base.schedules import at_step, covered_steps
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import Action, Observation, Observes, State, System, Time
from jaxctrl.preferences.sphere import (
    Catalogue,
    as_catalogue,
    as_directions,
    direction,
    inner,
    unit,
)


class User(System):
    """A plant whose state x is a preference and whose action q is an item, both unit vectors.

    The output is the rating `x'q`, seen after acting. The step is
    `eta_t = step_size / (1 + decay t)`, and a disturbance w is added before normalising.

    Args:
        catalogue: the items' embeddings, one a row. Only their directions count.
        step_size: a number, or one for each step.
        decay: zero for constant steps.
        revealed: show the recommender the preference itself instead of ratings.
    """

    catalogue: Catalogue
    step_size: Float[Array, "*T"]
    decay: Scalar
    revealed: bool = eqx.field(static=True)

    def __init__(
        self, catalogue: Any, step_size: Any = 0.1, decay: Any = 0.0, *, revealed: bool = False
    ):
        self.catalogue = as_catalogue(catalogue)
        self.step_size = as_positive(step_size, "step_size", (), ("T",), or_zero=True)
        self.decay = as_positive(decay, "decay", or_zero=True)
        self.revealed = bool(revealed)

    @abc.abstractmethod
    def pull(self, x: State, q: Action) -> Scalar | float:
        """The multiple of the item that a step of size one adds to the preference."""

    @property
    def state_dim(self) -> int:
        return self.catalogue.shape[-1]

    @property
    def action_dim(self) -> int:
        return self.state_dim

    @property
    def observation_dim(self) -> int:
        return self.state_dim if self.revealed else 1

    @property
    def observes(self) -> Observes:
        return "state" if self.revealed else "late output"

    @property
    def steps(self) -> int | None:
        return covered_steps((self.step_size, 0))

    def admit(self, x: State) -> State:
        return as_directions(x, "x0 (the first preference, zero if not given)")

    def actuate(self, u: Action) -> Action:
        return direction(u)

    def observe(self, x: State, u: Action | None, t: Time) -> Observation:
        return x if u is None else inner(x, u)[None]

    def step(self, x: State, u: Action, w: State, t: Time) -> State:
        eta = at_step(self.step_size, 0, t) / (1 + self.decay * t)
        return unit(x + eta * self.pull(x, u) * u + w)


class Assimilation(User):
    """`x <- unit(x + eta q)`: the preference moves towards every item. See `User`."""

    def pull(self, x: State, q: Action) -> float:
        return 1.0


class BiasedAssimilation(User):
    """`x <- unit(x + eta (x'q) q)`: towards items it likes, away from the rest. See `User`."""

    def pull(self, x: State, q: Action) -> Scalar:
        return inner(x, q)


def dissatisfaction(x: State, q: Action, t: Time) -> Scalar:
    """The cost `1 - x'q`: how far the noiseless rating is below the highest possible."""
    return 1 - inner(x, q)


def as_user(user: Any, name: str = "user") -> User:
    """Refuse any other kind of plant."""
    if not isinstance(user, User):
        raise InputError(
            f"{name} must be an Assimilation or a BiasedAssimilation, but is a "
            f"{type(user).__name__}."
        )
    return user
