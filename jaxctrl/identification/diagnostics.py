"""What a record can and cannot tell, before any model is fitted."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.numerics import peak, ratio
from jaxctrl.base.tracing import precise
from jaxctrl.identification.layout import Layout, spread_out
from jaxctrl.identification.subspace import hankel_triangle, triangle
from jaxctrl.linalg.dense import singular_values

# A component of the input this much weaker than the strongest is taken for its rounding.
_FAINT = 1e-3
_MOST_ROWS = 2**13
_GROWTH = 20


def richness(layout: Layout, inputs: Any, most: int) -> tuple[Int[Array, " m"], Bool[Array, ""]]:
    """Each input's order of excitation, exact up to `most`, and whether they are independent.

    The order is the rank of the input's shifted copies: two for each sinusoid. Some shifts are
    long, as the near copies of a smooth input are alike however rich it is.
    """
    lengths = np.sort(layout.lengths)
    lengths = lengths[lengths >= min(lengths[-1], 2 * most)]
    typical = lengths[(len(lengths) - 1) // 2]
    reach = (
        typical // 2
        if layout.count(typical) < 4 * most
        else max(typical // 2, min(typical - 1, most))
    )
    near = np.arange(min(most, reach) + 1)
    far = np.concatenate([np.geomspace(1, reach, most), np.linspace(0, reach, most)])
    shifts = np.unique(np.concatenate([near, reach - near, far.astype(int)]))
    depth = int(min(5, typical))
    rows = (layout.windows(x, _MOST_ROWS, padded=False) for x in (reach + 1, depth))
    return _richness(inputs, shifts, *rows, depth)


@functools.partial(jax.jit, static_argnames="depth")
@precise
def _richness(inputs: Array, shifts: Array, long: Array, short: Array, depth: int) -> tuple:
    def rank(channel: Array) -> Array:
        copies = channel[long[:, None] + shifts[None]]
        values = singular_values(copies - copies.mean(axis=0, keepdims=True))
        return jnp.sum(values > _FAINT * values[0])

    m = inputs.shape[1]
    if m == 1:
        return rank(inputs[:, 0])[None], jnp.bool_(True)
    R = hankel_triangle(inputs, short, jnp.ones(len(short), inputs.dtype), depth)

    def own_share(channel: Array) -> Array:
        """What the other inputs, a few steps either way, leave unexplained."""
        others = R[:, 1:].reshape(len(R), depth, m)[..., (channel + jnp.arange(1, m)) % m]
        own = R[:, 1 + depth // 2 * m + channel]
        return triangle(jnp.column_stack([R[:, 0], others.reshape(len(R), -1), own]))[-1, -1]

    return jax.lax.map(rank, inputs.T), (jax.lax.map(own_share, jnp.arange(m)) > _FAINT).all()


def quarters(ages: np.ndarray) -> Int[np.ndarray, " T"]:
    """Which quarter of the longest experiment each row falls in."""
    return (ages // -(-(int(ages.max()) + 1) // 4)).astype(np.int8)


def grows(
    outputs: Float[Array, "T p"], inputs: Float[Array, "T m"], quarter: Array, degree: int
) -> Bool[Array, ""]:
    """Whether an output swells all along, far beyond what that power of the inputs does."""

    if len(quarter) > _MOST_ROWS:
        rows = spread_out(len(quarter), _MOST_ROWS)
        outputs, inputs, quarter = outputs[rows], inputs[rows], quarter[rows]
    members = (quarter[None] == jnp.arange(4)[:, None]).astype(outputs.dtype)

    def variances(values: Array) -> Float[Array, "4 channels"]:
        seen, values = ~jnp.isnan(values), jax.lax.stop_gradient(values / peak(values))
        counts = members @ seen.astype(values.dtype)
        means = ratio(members @ jnp.where(seen, values, 0), counts)
        return members @ jnp.where(seen, values - members.T @ means, 0) ** 2 / counts

    # A plant remembers earlier inputs. A quarter before any input, or with no outputs, has no say.
    drive = jax.lax.cummax(variances(inputs).sum(axis=1, keepdims=True))
    rise = ratio(variances(outputs), drive**degree, otherwise=jnp.nan)
    known = ~jnp.isnan(rise)
    highest = jax.lax.cummax(jnp.where(known, rise, 0))
    first = jnp.take_along_axis(rise, known.argmax(axis=0)[None], axis=0)[0]
    return jnp.any(~(rise < highest).any(axis=0) & (highest[-1] > _GROWTH**2 * first))
