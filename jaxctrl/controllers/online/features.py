"""The features of a disturbance-action policy: recent disturbances, and perhaps a constant."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.core.controller import Feedback
from jaxctrl.core.system import State
from jaxctrl.models.linear_system import LinearSystem

Features = Float[Array, " d"]
Policy = Float[Array, "m d"]


class History(eqx.Module):
    """The layout `[w_{t-1}, ..., w_{t-memory}, 1]`, where the 1 is there only with `offset`.

    A policy is a matrix with a row for each action and a column for each feature.
    """

    channels: int = eqx.field(static=True)
    memory: int = eqx.field(static=True)
    offset: bool = eqx.field(static=True)

    @property
    def lagged(self) -> int:
        """The number of features that are disturbances."""
        return self.channels * self.memory

    @property
    def size(self) -> int:
        return self.lagged + self.offset

    @property
    def lags(self) -> np.ndarray:
        """Each feature's age in steps; zero for the constant."""
        return np.pad(np.repeat(np.arange(self.memory) + 1, self.channels), (0, int(self.offset)))

    def init(self, dtype: jnp.dtype) -> Features:
        return jnp.asarray(self.lags == 0, dtype)

    def push(self, features: Features, w: State) -> Features:
        """The next step's features."""
        return self.delay(features, jnp.concatenate([w, features[self.lagged :]]))

    def newest(self, columns: Float[Array, "*rows d"]) -> Float[Array, "*rows k"]:
        """The columns that are not an earlier column delayed: the last w, and the constant."""
        return jnp.concatenate([columns[..., : self.channels], columns[..., self.lagged :]], -1)

    def delay(self, columns: Float[Array, "*rows d"], newest: Array) -> Float[Array, "*rows d"]:
        """Age the columns by a step, with a new value of `newest`."""
        n = self.channels
        return jnp.concatenate(
            [newest[..., :n], columns[..., : self.lagged - n], newest[..., n:]], -1
        )

    def blocks(self, policy: Policy) -> tuple[Float[Array, "H m n"], Float[Array, " m"] | None]:
        """The matrices `M[i]` that multiply `w_{t-1-i}`, and the offset."""
        M = policy[:, : self.lagged].reshape(-1, self.memory, self.channels).swapaxes(0, 1)
        return M, policy[:, -1] if self.offset else None

    def join(self, M: Float[Array, "H m n"], offset: Float[Array, " m"] | None) -> Policy:
        """The inverse of `blocks`."""
        lagged = M.swapaxes(0, 1).reshape(-1, self.lagged)
        return lagged if offset is None else jnp.column_stack([lagged, offset])


def recover_disturbance(model: LinearSystem, feedback: Feedback, denoise: bool = False) -> State:
    """What the model did not predict. With `denoise`, entries within rounding of zero are zero."""
    x, u = feedback.observation, feedback.action
    assert feedback.next_observation is not None  # the state is never late
    w = feedback.next_observation - model.predict(x, u)
    if not denoise:
        return w
    magnitude = jnp.abs(model.A) @ jnp.abs(x) + jnp.abs(model.B) @ jnp.abs(u)
    return jnp.where(jnp.abs(w) < 4 * jnp.finfo(w.dtype).eps * magnitude, 0, w)
