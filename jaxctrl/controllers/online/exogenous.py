"""A lower bound on the true disturbance, which holds however wrong the model is.

A wrong A and B add a linear function of the state and the action to the recovered disturbance. So
what is left of it after a regression on those is no larger than the true one, and cannot be the
controller's own doing.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxctrl.base.batching import when
from jaxctrl.base.kernels import put, rowwise
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.looped import reflect_into

_BLOCK = 4  # steps between factorisations
# The steps that the regression remembers, beyond the number of its regressors.
_MEMORY = 40


class Exogenous(NamedTuple):
    factor: Float[Array, "k k+p"]
    rows: Float[Array, "block k+p"]
    energy: Scalar  # of the regression's residuals, a step

    @classmethod
    def at_rest(cls, regressors: int, channels: int, dtype: jnp.dtype) -> "Exogenous":
        width = regressors + channels
        shapes = (regressors, width), (_BLOCK, width), ()
        return cls(*(jnp.zeros(shape, dtype) for shape in shapes))

    def update(
        self, row: Float[Array, " k+p"], metric: Float[Array, "p p"], steps: Int[Array, ""]
    ) -> "Exogenous":
        """Take in the state, the action and the disturbance of the step after `steps` others."""
        k, due = len(self.factor), steps % _BLOCK == _BLOCK - 1
        rows = put(self.rows, row, steps % _BLOCK)
        rate = _BLOCK / (_MEMORY + k)

        def absorb() -> tuple[Array, Scalar]:
            factor, residuals = reflect_into((1 - rate) ** 0.5 * self.factor, rows)
            latest = rowwise(lambda row: row @ metric @ row, residuals).mean()
            weight = jnp.maximum(rate, _BLOCK / (steps + 1).astype(row.dtype))
            return factor, self.energy + weight * (latest - self.energy)

        factor, energy = when(due, absorb, (self.factor, self.energy))
        return Exogenous(factor, rows, energy)
