"""Random choices among finitely many options, and the controller that makes them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxctrl.base.checks import as_key, as_positive
from jaxctrl.base.errors import InputError, checked, is_traced
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import Action, Observes, Time

Weights = Float[Array, " options"]


@settled
def as_distribution(value: Any, name: str, size: int) -> Weights:
    """Convert to probabilities. They are not rescaled, so each has a derivative of its own."""
    weights = as_positive(value, name, (size,), or_zero=True)
    total = weights.sum() if is_traced(weights) else np.asarray(weights).sum(dtype=float)
    error = InputError(f"{name} must add up to one, as probabilities. Divide by their sum.")
    return checked(weights, abs(total - 1) <= 1e-4, error)


@compiled
def thresholds_of(weights: Weights) -> Weights:
    """Running totals that, despite rounding, stay level across an option of weight zero."""
    return jax.lax.cummax(jnp.cumsum(weights) * jnp.sign(weights))


def draw(key: PRNGKeyArray, thresholds: Weights, t: Time) -> tuple[Int[Array, ""], Scalar]:
    """The index drawn at step t, and a factor of one by which to multiply what it selects.

    The factor is NaN if the weights are, and so is its derivative in them: a sampled path has
    none, and zero would pass for the derivative of the expectation.
    """
    total = thresholds[-1]
    # A folded key is random bits already. `uniform` would hash them again, at twice the cost.
    bits = jax.random.key_data(jax.random.fold_in(key, t))[0]
    level = total * ((bits >> 9).astype(total.dtype) / 2**23)
    index = jnp.searchsorted(thresholds, level, side="right", method="scan_unrolled")
    return index, _no_slope(total)


@jax.custom_jvp
def _no_slope(total: Scalar) -> Scalar:
    return jnp.sign(total)


_no_slope.defjvps(lambda change, result, total: jnp.nan * change)


class Lottery(Controller):
    """Plays a row of `options` drawn afresh at each step. A draw depends on the key and t alone."""

    options: Float[Array, "options m"]
    thresholds: Weights
    key: PRNGKeyArray

    def __init__(self, options: Array, weights: Weights, key: Any):
        self.options = options
        self.thresholds = settled(thresholds_of)(weights)
        self.key = as_key(key)

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("state", "output", "late output")

    def act(self, state: None, observation: Any, t: Time) -> tuple[Action, None]:
        index, one = draw(self.key, self.thresholds, t)
        return one * self.options[index], None
