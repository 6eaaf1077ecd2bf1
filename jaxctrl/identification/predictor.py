"""A model's errors along a record, and their derivatives in its parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.numerics import inverse_root, times
from jaxctrl.core.system import State
from jaxctrl.identification.layout import Blocks
from jaxctrl.linalg.dense import Square, diagonal, product
from jaxctrl.linalg.least_squares import scaled_whitener


class Predictor(NamedTuple):
    """With u and y measured from the offsets, `e = y - C x - D u` and `x' = A x + B u + K e`.

    Without K it simulates.
    """

    A: Square
    B: Float[Array, "n m"]
    C: Float[Array, "p n"]
    D: Float[Array, "p m"]
    K: Float[Array, "n p"] | None
    input_offset: Float[Array, " m"]
    output_offset: Float[Array, " p"]

    @property
    def loop(self) -> Square:
        """The matrix through which a past state matters."""
        return self.A if self.K is None else self.A - product(self.K, self.C)

    def step(self, x: State, u: Array, y: Array, seen: Array) -> tuple[State, Array, Array]:
        """The next state, the error where it is seen, and the predicted output."""
        u = u - self.input_offset
        predicted = times(self.C, x) + times(self.D, u) + self.output_offset
        error = jnp.where(seen, y - predicted, 0)
        x = times(self.A, x) + times(self.B, u)
        return x if self.K is None else x + times(self.K, error), error, predicted


class Fit(NamedTuple):
    """All that is fitted to a record."""

    model: Predictor
    initial_states: Float[Array, "experiments n"]


class Trace(NamedTuple):
    states: Float[Array, "blocks steps n"]
    errors: Float[Array, "blocks steps p"]
    predictions: Float[Array, "blocks steps p"]


def trace(fit: Fit, blocks: Blocks) -> Trace:
    model = fit.model

    def through(x: State, block: Blocks) -> tuple[State, Array]:
        x = jnp.where(block.opens, fit.initial_states[block.experiment], x)
        return jax.lax.scan(lambda x, row: (model.step(x, *row)[0], x), x, block[:3])

    states = hot_loop(lambda: jax.lax.scan(through, fit.initial_states[0], blocks.each())[1])
    return Trace(states, *jax.vmap(jax.vmap(model.step))(states, *blocks[:3])[1:])


def restarted(fit: Fit, blocks: Blocks, weights: Float[Array, " p"]) -> tuple[Fit, Array]:
    """The fit with the initial states of least weighted error, and those errors."""
    (experiments, n), dtype = fit.initial_states.shape, weights.dtype

    def errors(shift: State) -> tuple[Array, Array]:
        moved = fit._replace(initial_states=fit.initial_states + shift[None])
        found = trace(moved, blocks).errors * weights[None, None]
        return found, found

    def best_shift(rows: Float[Array, "n n+1"]) -> State:
        gram = rows[:, :n]
        root = scaled_whitener(gram, inverse_root(diagonal(gram)), 8 * n * jnp.finfo(dtype).eps)
        return -root @ rows[:, -1] @ root

    slopes, values = jax.jacfwd(errors, has_aux=True)(jnp.zeros(n, dtype))
    rows = jnp.einsum("btpi,btpj->bij", slopes, jnp.concatenate([slopes, values[..., None]], 3))
    shifts = jax.vmap(best_shift)(jax.ops.segment_sum(rows, blocks.experiment, experiments))
    values += jnp.einsum("btpi,bi->btp", slopes, shifts[blocks.experiment])
    return fit._replace(initial_states=fit.initial_states + shifts), values


class Normal(NamedTuple):
    """Products of the columns `[d/dx0, d/dparameters, value]` of the whitened errors.

    An initial state bears on one experiment alone, so its rows are kept for each.
    """

    own: Float[Array, "experiments n n+size+1"]
    shared: Float[Array, "size+1 size+1"]


def normal_equations(fit: Fit, blocks: Blocks, states: Array, whitener: Square) -> Normal:
    """Differentiate along the `states` of a trace. Only one block's Jacobian is ever held."""
    point, rebuild = ravel_pytree(fit.model)
    experiments, n = fit.initial_states.shape
    width = n + len(point) + 1
    fresh = jnp.eye(n, width, dtype=point.dtype)

    def local(x: State, *row: Array) -> Any:
        def step(x: State, point: Array) -> tuple[tuple[State, Array], Array]:
            x, error, _ = rebuild(point).step(x, *row)
            whitened = times(whitener, error)
            return (x, whitened), whitened

        ((F, drive), (H, direct)), error = jax.jacrev(step, (0, 1), has_aux=True)(x, point)
        direct = jnp.pad(jnp.hstack([direct, error[:, None]]), ((0, 0), (n, 0)))
        return F, jnp.pad(drive, ((0, 0), (n, 1))), H, direct

    def through(carry: tuple[Array, Normal], given: tuple[Blocks, Array]) -> tuple[tuple, None]:
        (slopes, sums), (block, states) = carry, given
        F, drive, H, direct = jax.vmap(local)(states, *block[:3])
        slopes, along = jax.lax.scan(
            lambda slopes, now: (product(now[0], slopes) + now[1], slopes),
            jnp.where(block.opens, fresh, slopes),
            (F, drive),
        )
        columns = (jax.vmap(product)(H, along) + direct).reshape(-1, width)
        gram = columns.T @ columns
        sums = Normal(sums.own.at[block.experiment].add(gram[:n]), sums.shared + gram[n:, n:])
        return (slopes, sums), None

    shapes = (experiments, n, width), (width - n, width - n)
    start = fresh, Normal(*(jnp.zeros(shape, point.dtype) for shape in shapes))
    return jax.lax.scan(through, start, (blocks.each(), states))[0][1]
