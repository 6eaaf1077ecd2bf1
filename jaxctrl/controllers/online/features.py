"""What a policy reads: recent disturbances, any further features, and perhaps a constant."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError
from jaxctrl.base.schedules import shortest
from jaxctrl.core.disturbance import Signal
from jaxctrl.core.system import Time

Features = Float[Array, " d"]
Policy = Float[Array, "m d"]


class FeatureMap(eqx.Module):
    """Further features for an online controller, from the time or from past disturbances."""

    @property
    def steps(self) -> int | None:
        """How many steps its data cover, if there is a limit."""
        return None

    @abc.abstractmethod
    def ranks(self, channels: int) -> np.ndarray:
        """For each feature, a number from 1 up. The learner is slower to believe a high one."""

    def init(self, zero: Signal) -> PyTree:
        """The state before any disturbance."""
        return None

    def push(self, state: Any, w: Signal) -> PyTree:
        """The state after one more."""
        return state

    @abc.abstractmethod
    def read(self, state: Any, t: Time) -> Features:
        """The features at step t, one for each rank."""


class Recall(NamedTuple):
    """A `History`'s state."""

    recent: Features  # the disturbances and the constant
    further: tuple[PyTree, ...]


class History(eqx.Module):
    """The layout `[w_{t-1}, ..., w_{t-memory}, further features, 1]`. The 1 is there with `offset`.

    A policy is a matrix with a row for each action and a column for each feature.
    """

    channels: int = eqx.field(static=True)
    memory: int = eqx.field(static=True)
    offset: bool = eqx.field(static=True)
    further: tuple[FeatureMap, ...]

    def __init__(self, channels: int, memory: int, offset: bool, further: Any = ()):
        self.channels, self.offset = channels, bool(offset)
        self.memory = as_count(memory, "memory", least=1)
        self.further = tuple(further) if isinstance(further, list | tuple) else (further,)
        if not all(isinstance(part, FeatureMap) for part in self.further):
            raise InputError("features must be like Forecast(values) or Spectral(length).")

    @property
    def lagged(self) -> int:
        """The number of features that are disturbances."""
        return self.channels * self.memory

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def steps(self) -> int | None:
        return shortest(part.steps for part in self.further)

    @property
    def ranks(self) -> np.ndarray:
        """A disturbance's age in steps, a further feature's own rank, and zero for the constant."""
        lags = np.repeat(np.arange(self.memory) + 1, self.channels)
        further = (part.ranks(self.channels) for part in self.further)
        return np.concatenate([lags, *further, np.zeros(int(self.offset), int)])

    def init(self, dtype: jnp.dtype) -> Recall:
        recent = jnp.asarray(np.arange(self.lagged + self.offset) == self.lagged, dtype)
        zero = jnp.zeros(self.channels, dtype)
        return Recall(recent, tuple(part.init(zero) for part in self.further))

    def push(self, recall: Recall, w: Signal) -> Recall:
        recent = self.delay(recall.recent, jnp.concatenate([w, recall.recent[self.lagged :]]))
        pairs = zip(self.further, recall.further, strict=True)
        return Recall(recent, tuple(part.push(state, w) for part, state in pairs))

    def read(self, recall: Recall, t: Time) -> Features:
        if not self.further:
            return recall.recent
        pairs = zip(self.further, recall.further, strict=True)
        lagged, constant = jnp.split(recall.recent, [self.lagged])
        return jnp.concatenate([lagged, *(part.read(state, t) for part, state in pairs), constant])

    def newest(self, columns: Float[Array, "*rows d"]) -> Float[Array, "*rows k"]:
        """The columns that are not an earlier column delayed: all but the older disturbances."""
        return jnp.concatenate([columns[..., : self.channels], columns[..., self.lagged :]], -1)

    def delay(self, columns: Float[Array, "*rows d"], newest: Array) -> Float[Array, "*rows d"]:
        """Age the columns by a step, with a new value of `newest`."""
        n = self.channels
        return jnp.concatenate(
            [newest[..., :n], columns[..., : self.lagged - n], newest[..., n:]], -1
        )

    def blocks(self, policy: Policy) -> tuple[Float[Array, "H m n"], Array | None, Array | None]:
        """The matrices `M[i]` on `w_{t-1-i}`, the matrix on further features, and the offset."""
        M = policy[:, : self.lagged].reshape(-1, self.memory, self.channels).swapaxes(0, 1)
        G = policy[:, self.lagged : self.size - self.offset] if self.further else None
        return M, G, policy[:, -1] if self.offset else None

    def join(self, M: Float[Array, "H m n"], G: Array | None, offset: Array | None) -> Policy:
        """The inverse of `blocks`."""
        lagged = M.swapaxes(0, 1).reshape(-1, self.lagged)
        return jnp.column_stack([part for part in (lagged, G, offset) if part is not None])
