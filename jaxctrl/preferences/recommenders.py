"""Controllers that choose a user's next item."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError, checked, nan_unless
from jaxctrl.base.schedules import at_step, covered_steps
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.core.controller import Controller, Feedback
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import Action, Observes, Time
from jaxctrl.preferences.sampling import Lottery, as_distribution, place_of_largest
from jaxctrl.preferences.sphere import Catalogue, Direction, as_catalogue, as_directions
from jaxctrl.preferences.users import User, as_user


class Fixed(Controller):
    """Shows one item for ever, or row t of a (T, d) array at step t."""

    item: Float[Array, "*T d"]

    def __init__(self, item: Any):
        self.item = as_directions(item, "item", ("d",), ("T", "d"))

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("state", "output", "late output")

    @property
    def steps(self) -> int | None:
        return covered_steps((self.item, 1))

    def act(self, state: None, observation: Any, t: Time) -> tuple[Action, None]:
        return at_step(self.item, 1, t), None


class Greedy(Controller):
    """Shows the item of the model's catalogue that would be rated highest now.

    Args:
        model: the user as the recommender knows them.
        preference: the first preference, known or estimated. The recommender follows it through
            the model, and ignores ratings. Without it the user must be `revealed`.
    """

    model: User
    preference: Direction | None

    def __init__(self, model: User, preference: Any = None):
        self.model = as_user(model, "model")
        if preference is None and not model.revealed:
            raise InputError(
                "Greedy must know the preference. Pass the first one as preference, or build the "
                "user with revealed=True."
            )
        shape = (model.state_dim,)
        self.preference = (
            None if preference is None else as_directions(preference, "preference", shape)
        )

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("state",) if self.preference is None else ("state", "late output")

    @property
    def dims(self) -> tuple[int, int]:
        return self.model.observation_dim, self.model.action_dim

    @property
    def steps(self) -> int | None:
        return None if self.preference is None else self.model.steps

    def init(self) -> Direction | None:
        return self.preference

    def act(self, state: Direction | None, observation: Any, t: Time) -> tuple[Action, Any]:
        return favourite(self.model.catalogue, observation if state is None else state), state

    def update(self, state: Direction | None, feedback: Feedback) -> Direction | None:
        if state is None:
            return None
        return self.model.step(state, feedback.action, jnp.zeros_like(state), feedback.t)


def favourite(catalogue: Catalogue, preference: Direction) -> Direction:
    """The item that a preference rates highest."""
    index = place_of_largest(catalogue @ preference)
    return nan_unless(jnp.isfinite(preference).all(), catalogue[index])


class SignLearner(Controller):
    """Learns only whether the user likes one item, and shows it or its opposite accordingly.

    It adds up the ratings of the first and subtracts those of the second, and follows the sign of
    the total, so there is no length of exploration to choose.

    Args:
        catalogue: the items' embeddings, one a row.
        index: the item to ask about. Its opposite is the item least like it.
    """

    pair: Float[Array, "2 d"]

    def __init__(self, catalogue: Any, *, index: int = 0):
        catalogue, index = as_catalogue(catalogue), as_count(index, "index")
        if index >= len(catalogue):
            raise InputError(f"index is {index}, but catalogue has only {len(catalogue)} items.")
        pair, opposed = settled(_opposed_pair)(catalogue, np.int32(index))
        error = InputError(
            f"catalogue has no item opposed to item {index}, with a negative inner product. "
            "Choose another index, or add the item's negative to the catalogue."
        )
        self.pair = checked(pair, opposed, error)

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("late output",)

    @property
    def dims(self) -> tuple[int, int]:
        return 1, self.pair.shape[-1]

    def init(self) -> Scalar:
        return jnp.zeros((), self.pair.dtype)

    def act(self, state: Scalar, observation: None, t: Time) -> tuple[Action, Scalar]:
        # Over a population, XLA would make a selection between the two items a slow gather.
        liked = nan_unless(jnp.isfinite(state), (state >= 0).astype(state.dtype))
        return liked * self.pair[0] + (1 - liked) * self.pair[1], state

    def update(self, state: Scalar, feedback: Feedback) -> Scalar:
        rating = feedback.observation[0]
        return state + jnp.where(state >= 0, rating, -rating)


@compiled
def _opposed_pair(catalogue: Catalogue, index: Any) -> tuple[Float[Array, "2 d"], Array]:
    item = catalogue[index]
    opposite = favourite(catalogue, -item)
    return jnp.stack([item, opposite]), item @ opposite < 0


class Randomised(Lottery):
    """Shows item i with probability `weights[i]`, independently at each step.

    Args:
        catalogue: the items' embeddings, one a row.
        key: recommenders with one key show the same items.
        weights: by default equal; `steering_weights` finds those that reach a target. A run's
            derivative in them is NaN.
    """

    def __init__(self, catalogue: Any, key: Any, weights: Any = None):
        catalogue = as_catalogue(catalogue)
        if weights is not None:
            weights = as_distribution(weights, "weights", len(catalogue))
        super().__init__(catalogue, weights, key)
