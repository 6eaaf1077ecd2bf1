"""What a record can and cannot tell, before any model is fitted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.numerics import ratio
from jaxctrl.base.tracing import precise
from jaxctrl.identification.layout import spread_out
from jaxctrl.linalg.dense import singular_values

# A component of the input this much weaker than the strongest is taken for its rounding.
_FAINT = 1e-3
_MOST_ROWS = 2**13
_GROWTH = 20


@functools.partial(jax.jit, static_argnames="most")
@precise
def richness(inputs: Float[Array, "T m"], most: int) -> tuple[Int[Array, " m"], Bool[Array, ""]]:
    """Each input's order of excitation, exact up to `most`, and whether they are independent.

    The order is the rank of the input's shifted copies: two for each sinusoid. Some shifts are
    long, as the near copies of a smooth input are alike however rich it is.
    """
    reach = len(inputs) // 2
    far = np.geomspace(1, reach, 2 * most).round().astype(int)
    shifts = np.union1d(np.arange(min(most, reach)), far)
    rows = np.append(0, spread_out(len(inputs) - reach, _MOST_ROWS))

    def rank(columns: Array) -> Array:
        values = singular_values(columns - columns.mean(axis=0, keepdims=True))
        return jnp.sum(values > _FAINT * values[0])

    orders = jax.lax.map(lambda channel: rank(channel[jnp.add.outer(rows, shifts)]), inputs.T)
    return orders, rank(inputs) == inputs.shape[1]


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

    swing, drive = variances(outputs), variances(inputs).sum(axis=1, keepdims=True)
    rise = ratio(swing, drive**degree, otherwise=jnp.inf)
    steady = (rise[1:] >= rise[:-1]).all(axis=0)
    return jnp.any(steady & (rise[-1] > _GROWTH**2 * rise[0]))


def peak(values: Array, axis: int | None = None) -> Array:
    """A unit in which powers of the values stay within range."""
    largest = jnp.nanmax(jnp.abs(jax.lax.stop_gradient(values)), axis, keepdims=axis is not None)
    return jnp.where(largest > 0, largest, 1)
