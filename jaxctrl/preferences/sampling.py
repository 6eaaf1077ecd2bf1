"""Random choices among finitely many options, and the controller that makes them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxctrl.base.checks import as_key, as_positive
from jaxctrl.base.errors import InputError, checked, is_traced
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import Action, Observes, Time

Weights = Float[Array, " options"]
Seed = UInt32[Array, "2"]

_FEW_OPTIONS = 256  # so many add up accurately one by one, which is ten times quicker in a batch
_WORTH_COMPARING = 32  # up to so many, comparing all beats the look-ups of a bisection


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
    if len(weights) <= _FEW_OPTIONS:
        return jax.lax.scan(lambda total, x: (total + x, total + x), 0 * weights[0], weights)[1]
    return jax.lax.cummax(jnp.cumsum(weights) * jnp.sign(weights))


def place_of_largest(values: Float[Array, " options"]) -> Int[Array, ""]:
    """`argmax`. Over a batch, these two reductions are several times quicker."""
    return _place_along_first_axis(jax.lax.stop_gradient(values))


@custom_vmap
def _place_along_first_axis(values: Float[Array, "options *batch"]) -> Int[Array, "*batch"]:
    def largest(values: Array) -> Array:
        # A selection keeps it out of XLA's library, which is slower.
        least = np.array(-np.inf, values.dtype)
        return jax.lax.reduce(values, least, lambda a, b: jax.lax.select(a > b, a, b), (0,))

    places = jax.lax.broadcasted_iota(values.dtype, values.shape, 0)
    places = jnp.where(values == largest(values)[None], places, len(values) - 1)
    return -largest(-places).astype(int)


@_place_along_first_axis.def_vmap
def _(size: int, batched: Any, values: Array) -> tuple[Array, bool]:
    """The batch goes last, so that a CPU's vectors run across it."""
    return jnp.moveaxis(_place_along_first_axis(jnp.moveaxis(values, 0, -1)), -1, 0), True


def seed_of(key: Any, stream: int) -> Seed:
    """What `draw` needs of a key. Streams of one key are independent."""
    return _seed(as_key(key), stream)


@settled
@compiled
def _seed(key: PRNGKeyArray, stream: int) -> Seed:
    return jax.random.bits(jax.random.fold_in(key, stream), (2,), jnp.uint32)


def _random_bits(seed: Seed, t: Time) -> UInt32[Array, ""]:
    """A keyed hash of the step, by two rounds of Wellons's `lowbias32` mixer.

    It fuses with what uses it, where JAX's own hash would be most of a user's step.
    """
    bits = jnp.asarray(t).astype(jnp.uint32)
    for word in seed:
        bits += word
        for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
            bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits


def draw(seed: Seed, thresholds: Weights, t: Time) -> tuple[Int[Array, ""], Scalar]:
    """The index drawn at step t, and a factor of one by which to multiply what it selects.

    The factor is NaN if the weights are, and so is its derivative in them: a sampled path has
    none, and zero would pass for the derivative of the expectation.
    """
    total = thresholds[-1]
    level = total * ((_random_bits(seed, t) >> 9).astype(total.dtype) / 2**23)
    method = "compare_all" if len(thresholds) <= _WORTH_COMPARING else "scan_unrolled"
    return jnp.searchsorted(thresholds, level, side="right", method=method), _no_slope(total)


@jax.custom_jvp
def _no_slope(total: Scalar) -> Scalar:
    return jnp.sign(total)


_no_slope.defjvps(lambda change, result, total: jnp.nan * change)


class Lottery(Controller):
    """Plays a row of `options` drawn afresh at each step. A draw depends on the key and t alone."""

    options: Float[Array, "options m"]
    thresholds: Weights | None  # None for equal chances
    seed: Seed

    def __init__(self, options: Array, weights: Weights | None, key: Any):
        self.options = options
        self.thresholds = None if weights is None else settled(thresholds_of)(weights)
        self.seed = seed_of(key, 0)

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("state", "output", "late output")

    def act(self, state: None, observation: Any, t: Time) -> tuple[Action, None]:
        if self.thresholds is None:
            index = _random_bits(self.seed, t) % len(self.options)
            # Without the barrier, XLA would hash again for each entry of the row.
            return self.options[jax.lax.optimization_barrier(index)], None
        index, one = draw(self.seed, self.thresholds, t)
        return one * self.options[index], None
