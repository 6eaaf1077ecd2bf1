"""The default optimiser of `train`: Adam, made blind to the units of the cost and of each entry."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import ratio
from jaxctrl.core.cost import Scalar

# The first steps move an array by this share of its size.
_RATE = 0.05
# No gradient exceeds the recent ones by more than this factor.
_OUTLIER = 4
# An entry's steps lengthen while its slope keeps its sign and they save under this share of the
# cost. They shorten if they would change the cost by more than all of it.
_TIMID, _STEADY = 0.01, 0.9
_LONGER, _SHORTER = 1.1, 0.8


def relative_adam(start: PyTree, count: int) -> optax.GradientTransformationExtraArgs:
    """For `count` updates from `start`, each of which is also given the `value` and its `grad`."""

    def size(array: Array) -> Scalar:
        return jnp.sqrt(jnp.mean(array**2))

    # An unstable start has gradients so large that Adam would never forget them.
    def to_recent_scale(updates: PyTree, state: Any, params: Any = None) -> tuple[PyTree, Scalar]:
        now = optax.tree.norm(updates, ord="inf")
        recent = jnp.where(state > 0, jnp.clip(state, now / _OUTLIER, now * _OUTLIER**2), now)
        return optax.tree.scale(ratio(1, recent), updates), _smoothed(recent, now)

    def in_proportion(change: Array, array: Array, first: Array) -> Array:
        return change * jnp.maximum(size(array), jnp.where(first.any(), size(first), 1))

    return optax.chain(
        optax.stateless(lambda gradient, _: _without_derivative(gradient)),
        optax.GradientTransformation(lambda params: 0 * optax.tree.norm(params), to_recent_scale),
        optax.adam(optax.cosine_decay_schedule(_RATE, count), b2=0.99),
        optax.stateless(lambda change, point: jax.tree.map(in_proportion, change, point, start)),
        _stretch_each_entry(),
    )


@jax.custom_jvp
def _without_derivative(tree: PyTree) -> PyTree:
    return tree


@_without_derivative.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    raise InputError(
        "The default optimiser's path is chaotic, so a derivative of train through it would mean "
        "nothing. Pass a smooth one, such as optimizer=optax.sgd(step)."
    )


def _stretch_each_entry() -> optax.GradientTransformationExtraArgs:
    """An array's size is no guide if it starts at zero, or if its entries have unlike units."""

    def init(params: PyTree) -> Any:
        return optax.tree.ones_like(params), optax.tree.zeros_like(params)

    def update(updates: PyTree, state: Any, params: Any = None, **given: Any) -> tuple[PyTree, Any]:
        def adapt(factor: Array, trend: Array, change: Array, slope: Array) -> Array:
            rise = ratio(factor * change * slope, jnp.abs(given["value"]))
            rash = (jnp.abs(rise) > 1) | (rise > 0) & (factor > 1)
            timid = (jnp.abs(trend) > _STEADY) & (-rise < _TIMID)
            return factor * jnp.where(rash, _SHORTER, jnp.where(timid, _LONGER, 1))

        (factors, trends), slopes = state, given["grad"]
        trends = jax.tree.map(lambda old, slope: _smoothed(old, jnp.sign(slope)), trends, slopes)
        factors = jax.tree.map(adapt, factors, trends, updates, slopes)
        return optax.tree.mul(factors, updates), (factors, trends)

    return optax.GradientTransformationExtraArgs(init, update)


def _smoothed(recent: Array, now: Array) -> Array:
    return 0.9 * recent + 0.1 * now
