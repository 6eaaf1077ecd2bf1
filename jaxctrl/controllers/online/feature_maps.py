"""Ready-made further features: what is known of the future, and a summary of the far past."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_count, as_series
from jaxctrl.base.errors import InputError
from jaxctrl.base.kernels import rowwise
from jaxctrl.controllers.online.features import FeatureMap, Features
from jaxctrl.core.disturbance import Signal
from jaxctrl.core.system import Time

_LONGEST = 2**15
_NODES = 400  # of the quadrature that factors the Hankel matrix


class Forecast(FeatureMap):
    """A series known in advance, such as the weather or a reference, in any units.

    At step t the policy reads rows t to `t + lookahead - 1`. The last row holds beyond the end.
    It reads them less the series' mean, and the mean apart, so a far zero hides nothing.
    """

    centred: Float[Array, "T k"]
    mean: Float[Array, " k"]
    lookahead: int = eqx.field(static=True)

    def __init__(self, values: Any, lookahead: int = 10):
        values = as_series(values, "values", "channels")
        as_count(len(values), "The length of values", least=1)
        self.mean = values.mean(axis=0)
        self.centred = values - self.mean[None]
        self.lookahead = as_count(lookahead, "lookahead", least=1)

    @property
    def steps(self) -> int:
        return self.centred.shape[-2]

    def ranks(self, channels: int) -> np.ndarray:
        return np.repeat([*range(1, self.lookahead + 1), 1], self.mean.shape[-1])

    def read(self, state: None, t: Time) -> Features:
        rows = self.centred[jnp.minimum(t + jnp.arange(self.lookahead), self.steps - 1)]
        return jnp.concatenate([rows.ravel(), self.mean])


class Spectral(FeatureMap):
    """The last `length` disturbances, summed under `count` fixed filters.

    The filters span every decay `a^i` with a between 0 and 1, to an error that falls exponentially
    in `count`. They suit slow, smooth memory, and not slow oscillation. They are the leading
    eigenvectors of the Hankel matrix `(1 - g)^(i+j-1) / (i+j-1)`, with `g = 1 / length`, after
    Brahmbhatt, Buzaglo, Druchyna and Hazan, "A New Approach to Controlling Linear Dynamical
    Systems".
    """

    length: int = eqx.field(static=True)
    count: int = eqx.field(static=True)

    def __init__(self, length: int, count: int = 8):
        self.count = as_count(count, "count", least=1)
        self.length = as_count(length, "length", least=max(self.count, 2))
        if self.length > _LONGEST or self.count > _NODES // 10:
            raise InputError(f"Spectral takes a length up to {_LONGEST} and up to 40 filters.")

    @property
    def filters(self) -> Float[np.ndarray, "count length"]:
        """Orthonormal rows, which weigh the newest disturbance first."""
        return _filters(self.length)[: self.count]

    def ranks(self, channels: int) -> np.ndarray:
        return np.repeat(np.arange(self.count) + 1, channels)

    def init(self, zero: Signal) -> Float[Array, "length n"]:
        return jnp.zeros((self.length, len(zero)), zero.dtype)

    def push(self, state: Float[Array, "length n"], w: Signal) -> Float[Array, "length n"]:
        return jnp.concatenate([w[None], state[:-1]])

    def read(self, state: Float[Array, "length n"], t: Time) -> Features:
        filters = jnp.asarray(self.filters, state.dtype)
        return rowwise(lambda weights: weights @ state, filters).ravel()


@functools.lru_cache(maxsize=8)
def _filters(length: int) -> np.ndarray:
    """The matrix is the integral of `[a^i][a^i]'` over a, so these are a thin factor's SVD."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    gaps = float(length) ** (-(nodes + 1) / 2)  # 1 - a, spread evenly in its logarithm
    factor = np.sqrt(weights * gaps)[:, None] * (1 - gaps[:, None]) ** np.arange(length)
    rows = np.linalg.svd(factor, full_matrices=False)[2][: _NODES // 10]
    return rows * np.where(rows[:, :1] < 0, -1, 1)
