"""The search behind the comparators in hindsight."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jaxctrl.base.numerics import ratio
from jaxctrl.core.cost import Scalar

Objective = Callable[[Float[Array, "m d"]], Scalar]

_ROUND = 10  # iterations between tests of progress
_MOST_ROUNDS = 100
# Kinks make the last digits slow. A search that runs out of rounds counts as settled if its last
# round gained less than this share of what it gained in all.
_SETTLED = 1e-4


class Minimum(NamedTuple):
    point: Float[Array, "m d"]
    value: Scalar
    settled: Bool[Array, ""]


def minimise(objective: Objective, start: Float[Array, "m d"]) -> Minimum:
    """L-BFGS, for well-scaled variables. The objective may be NaN where it is not allowed."""
    first = objective(start)
    unit = ratio(1, jnp.abs(first), otherwise=1)

    def scaled(point: Array) -> Scalar:
        value = unit * objective(point)
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    search = optax.scale_by_zoom_linesearch(30, initial_guess_strategy="one")
    solver = optax.lbfgs(memory_size=30, linesearch=search)

    def iterate(_: int, carry: tuple) -> tuple:
        point, state, best, least = carry
        value, gradient = optax.value_and_grad_from_state(scaled)(point, state=state)
        best, least = jnp.where(value < least, point, best), jnp.fmin(value, least)
        gradient = jax.tree.map(jnp.nan_to_num, gradient)
        step, state = solver.update(
            gradient, state, point, value=value, grad=gradient, value_fn=scaled
        )
        return point + step, state, best, least

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        rounds, gain, (*_, least) = carry
        return (rounds < _MOST_ROUNDS) & (gain > 4 * jnp.finfo(start.dtype).eps * jnp.abs(least))

    def run_round(carry: tuple) -> tuple:
        rounds, _, before = carry
        after = jax.lax.fori_loop(0, _ROUND, iterate, before)
        return rounds + 1, before[-1] - after[-1], after

    begin = (
        jnp.int32(0),
        jnp.full_like(first, jnp.inf),
        (start, solver.init(start), start, unit * first),
    )
    _, gain, (_, _, best, least) = jax.lax.while_loop(unfinished, run_round, begin)
    stalled = gain <= 4 * jnp.finfo(start.dtype).eps * jnp.abs(least)
    settled = jnp.isfinite(least) & (stalled | (gain <= _SETTLED * (unit * first - least)))
    # A search down an endless slope stalls too, when its steps are lost in rounding.
    settled &= least - scaled(2 * best - start) <= jnp.abs(unit * first - least) / 2 + _SETTLED
    settled &= jnp.isfinite(jax.grad(scaled)(best)).all()
    return Minimum(best, least / unit, settled)


def as_implicit(objective: Objective, point: Float[Array, "m d"]) -> Float[Array, "m d"]:
    """Give a minimiser the derivatives that follow from its gradient being zero."""

    def conjugate_gradients(hessian: Callable[[Array], Array], rhs: Array) -> Array:
        tolerance = float(jnp.finfo(rhs.dtype).eps) ** 0.6
        return jax.scipy.sparse.linalg.cg(hessian, rhs, tol=tolerance)[0]

    # On its own, `cg` cannot be transposed inside `custom_root`.
    solve = functools.partial(
        jax.lax.custom_linear_solve, solve=conjugate_gradients, symmetric=True
    )
    return jax.lax.custom_root(jax.grad(objective), point, lambda _, point: point, solve)
