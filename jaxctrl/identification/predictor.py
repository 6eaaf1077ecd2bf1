"""A model's errors along a record, and their derivatives in its parameters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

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


def _direct_effects(model: Predictor) -> tuple[Float[Array, "n+p size"], Int[np.ndarray, " size"]]:
    """Each parameter moves `[x', predicted]` by its column times one entry of `[x, u, e, 1]`."""
    (n, m), p = model.B.shape, len(model.C)
    to_state, to_output = np.split(np.eye(n + p, dtype=model.A.dtype), [n], axis=1)
    x, u, e, one = np.split(np.arange(n + m + p + 1), np.cumsum([n, m, p]))
    pairs = [(to_state, x), (to_state, u), (to_output, x), (to_output, u)]  # in the fields' order
    pairs += [] if model.K is None else [(to_state, e)]
    pairs += [(-jnp.vstack([model.B, model.D]), one), (to_output, one)]
    columns = jnp.hstack([moves.repeat(len(entries), axis=1) for moves, entries in pairs])
    return columns, np.concatenate([np.tile(entries, moves.shape[1]) for moves, entries in pairs])


def normal_equations(fit: Fit, blocks: Blocks, along: Trace, whitener: Square) -> Normal:
    """Differentiate along the fit's trace. Only one block's Jacobian is ever held."""
    model, (experiments, n) = fit.model, fit.initial_states.shape
    effects, entries = _direct_effects(model)
    effects, entries = jnp.pad(effects, ((0, 0), (n, 1))), np.pad(entries, (n, 1))
    width, dtype = len(entries), effects.dtype
    fresh, is_value = jnp.eye(n, width, dtype=dtype), (np.arange(width) == width - 1)[None]

    def step(slopes: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        regressors, error, seen = row
        direct = effects * regressors[None]
        misses = jnp.where(seen[:, None], -product(model.C, slopes) - direct[n:], 0)
        slopes = product(model.A, slopes) + direct[:n]
        slopes += 0 if model.K is None else product(model.K, misses)
        return slopes, product(whitener, jnp.where(is_value, error[:, None], misses))

    def through(carry: tuple[Array, Normal], given: tuple[Blocks, Trace]) -> tuple[tuple, None]:
        (slopes, sums), (block, (states, errors, _)) = carry, given
        parts = states, block.inputs - model.input_offset[None], errors, jnp.ones_like(errors)
        rows = jnp.hstack(parts)[:, entries], errors, block.seen
        slopes, columns = jax.lax.scan(step, jnp.where(block.opens, fresh, slopes), rows)
        gram = (columns := columns.reshape(-1, width)).T @ columns
        sums = Normal(sums.own.at[block.experiment].add(gram[:n]), sums.shared + gram[n:, n:])
        return (slopes, sums), None

    shapes = (experiments, n, width), (width - n, width - n)
    start = fresh, Normal(*(jnp.zeros(shape, dtype) for shape in shapes))
    return jax.lax.scan(through, start, (blocks.each(), along))[0][1]
