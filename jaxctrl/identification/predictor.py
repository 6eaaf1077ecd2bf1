"""A model's errors along a record, and their derivatives in its parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxctrl.base.kernels import LANES, hot_loop, rowwise
from jaxctrl.base.numerics import inverse_root, times
from jaxctrl.core.system import State
from jaxctrl.identification.layout import Blocks
from jaxctrl.linalg.dense import Square, diagonal, product
from jaxctrl.linalg.least_squares import scaled_whitener

_FUSED_TERMS = 2**12  # from here on, XLA hands a sum to a library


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


class Fit(NamedTuple):
    """All that is fitted to a record."""

    model: Predictor
    initial_states: Float[Array, "experiments n"]


class Trace(NamedTuple):
    states: Float[Array, "blocks steps n"]
    errors: Float[Array, "blocks steps p"]
    predictions: Float[Array, "blocks steps p"]


def trace(fit: Fit, blocks: Blocks) -> Trace:
    """Run the model along the record. The loop holds only what depends on the state."""
    A, B, C, D, K, input_offset, output_offset = fit.model
    inputs, firsts = blocks.inputs - input_offset[None, None], fit.initial_states[blocks.experiment]
    direct = _each_times(D, inputs) + output_offset[None, None]
    rows = _each_times(B, inputs), None if K is None else (blocks.outputs - direct, blocks.seen)

    def step(x: State, row: tuple) -> tuple[State, State]:
        push, measured = row
        if K is not None:
            push += times(K, jnp.where(measured[1], measured[0] - times(C, x), 0))
        return times(A, x) + push, x

    def through(x: State, block: tuple) -> tuple[State, Array]:
        opens, first, rows = block
        return jax.lax.scan(step, jnp.where(opens, first, x), rows)

    rest: Any = np.zeros(len(A), firsts.dtype)
    states = hot_loop(lambda: jax.lax.scan(through, rest, (blocks.opens, firsts, rows))[1])
    predictions = _each_times(C, states) + direct
    return Trace(states, jnp.where(blocks.seen, blocks.outputs - predictions, 0), predictions)


_each_times = jax.vmap(jax.vmap(times, (None, 0)), (None, 0))


def restarted(fit: Fit, blocks: Blocks, weights: Float[Array, " p"]) -> tuple[Fit, Array]:
    """The fit with the initial states of least weighted error, and those errors."""
    (experiments, n), dtype = fit.initial_states.shape, weights.dtype

    def errors(shift: State) -> Array:
        moved = fit._replace(initial_states=fit.initial_states + shift[None])
        return trace(moved, blocks).errors * weights[None, None]

    def best_shift(rows: Float[Array, "n n+1"]) -> State:
        gram = rows[:, :n]
        root = scaled_whitener(gram, inverse_root(diagonal(gram)), 8 * n * jnp.finfo(dtype).eps)
        return -root @ rows[:, -1] @ root

    values, change = jax.linearize(errors, jnp.zeros(n, dtype))
    slopes = jnp.moveaxis(rowwise(change, jnp.eye(n, dtype=dtype)), 0, -1)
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
    pairs += [(to_state, e), (-jnp.vstack([model.B, model.D]), one), (to_output, one)]
    columns = jnp.hstack([moves.repeat(len(entries), axis=1) for moves, entries in pairs])
    return columns, np.concatenate([np.tile(entries, moves.shape[1]) for moves, entries in pairs])


def _wide_product(left: Float[Array, "r k"], right: Float[Array, "k c"]) -> Float[Array, "r c"]:
    """`left @ right` for a few long rows, in forms that a kernel can hold."""
    if len(left) * right.size < _FUSED_TERMS:
        return jnp.sum(left[:, :, None] * right[None], axis=1)
    return rowwise(lambda row: row @ right, left)


def normal_equations(fit: Fit, blocks: Blocks, along: Trace, whitener: Square) -> Normal:
    """Differentiate along the fit's trace. Only one block's Jacobian is ever held."""
    model, (experiments, n) = fit.model, fit.initial_states.shape
    K, (effects, entries) = model.K, _direct_effects(model)
    assert K is not None
    used = n + len(entries) + 1
    ends = n, 1 + -used % LANES
    effects, entries = jnp.pad(effects, ((0, 0), ends)), np.pad(entries, ends)
    width, dtype = len(entries), effects.dtype
    fresh, is_value = jnp.eye(n, width, dtype=dtype), np.eye(1, width, used - 1, dtype)

    def step(slopes: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        regressors, error, seen = row
        direct = effects * regressors[None]
        misses = jnp.where(seen[:, None], -_wide_product(model.C, slopes) - direct[n:], 0)
        slopes = _wide_product(model.A, slopes) + direct[:n] + _wide_product(K, misses)
        return slopes, _wide_product(whitener, misses + is_value * error[:, None])

    def through(carry: tuple[Array, Normal], given: tuple[Blocks, Trace]) -> tuple[tuple, None]:
        (slopes, sums), (block, (states, errors, _)) = carry, given
        parts = states, block.inputs - model.input_offset[None], errors, jnp.ones_like(errors)
        rows = jnp.hstack(parts)[:, entries], errors, block.seen
        first = jnp.where(block.opens, fresh, slopes)
        slopes, columns = hot_loop(lambda: jax.lax.scan(step, first, rows))
        gram = ((columns := columns.reshape(-1, width)).T @ columns)[:used, :used]
        sums = Normal(sums.own.at[block.experiment].add(gram[:n]), sums.shared + gram[n:, n:])
        return (slopes, sums), None

    shapes = (experiments, n, used), (used - n, used - n)
    start = fresh, Normal(*(jnp.zeros(shape, dtype) for shape in shapes))
    return jax.lax.scan(through, start, (blocks.each(), along))[0][1]
