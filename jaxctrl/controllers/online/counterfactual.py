"""Where the plant would be now, had one policy been played throughout.

That state is affine in the policy: the response to the disturbances under K alone, plus the
response to the policy's actions. There are two ways to keep the second part.
"""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxctrl.base.errors import is_traced
from jaxctrl.base.kernels import put
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step, covered_steps, shortest
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.controllers.online.features import Features, History, Policy
from jaxctrl.controllers.quadratic import QuadraticModel
from jaxctrl.core.system import Action, State, Time
from jaxctrl.linalg.dense import solve
from jaxctrl.linalg.lyapunov import impulse_response
from jaxctrl.linalg.riccati import Gain
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant

# The share of any input's impulse response that an automatic truncation may leave out.
_NEGLIGIBLE_TAIL = 0.05
# XLA on CPU can compile a small loop into one kernel, but not if it holds a matrix product.
# Below so many multiplications a product is therefore spelled out in vectors, or taken by rows.
_SMALL_PRODUCT, _FEW_VECTORS = 2**14, 40_000


class Past(NamedTuple):
    """What a counterfactual remembers of the disturbances."""

    features: Features | Any  # this step's; None between steps
    natural: State  # the state under K alone
    trace: Array  # what carries the policy's effect on the state
    row: Int[Array, ""] | None = None  # where these features go, if the trace is a ring


class Counterfactual(eqx.Module):
    """The state that a policy would have reached from rest, and the action it would take.

    An offset counts as having been applied for ever, so it is judged by its steady state.
    """

    history: History
    K: Float[Array, "*T m n"]
    F: Float[Array, "*T n n"]
    steady: Float[Array, "n m"]  # where a constant action takes the state

    @abc.abstractmethod
    def init(self) -> Past: ...

    def at(self, t: Time) -> "Counterfactual":
        """The same with step t's matrices, which the methods below need."""
        return self

    def opened(self, past: Past, features: Features) -> Past:
        """The past, made ready for this step's reading and for `advance`."""
        return past._replace(features=features)

    @abc.abstractmethod
    def advance(self, past: Past, w: State) -> Past: ...

    @abc.abstractmethod
    def _effect(self, past: Past, policy: Policy) -> State: ...

    @abc.abstractmethod
    def echo(self, past: Past, gain: Gain) -> Features:
        """Each feature sent into an input and read back by that row of `gain`, averaged."""

    def _rest(self, held: Array) -> Past:
        """No disturbance so far. `held` is the trace of a feature that has always been one."""
        constant = jnp.asarray(self.history.ranks == 0, held.dtype)
        return Past(None, jnp.zeros(self.F.shape[-1], held.dtype), jnp.tensordot(held, constant, 0))

    def point(self, past: Past, policy: Policy) -> tuple[State, Action]:
        y = past.natural + self._effect(past, policy)
        return y, policy @ past.features - times(self.K, y)


class Exact(Counterfactual):
    """Carries the state's derivative in the policy. A step costs `H n^2 m + n^3 m`."""

    B: Float[Array, "*T n m"]
    is_constant: bool = eqx.field(static=True)

    def init(self) -> Past:
        return self._rest(self.steady)

    def at(self, t: Time) -> "Exact":
        K, F, B = (at_step(matrix, 2, t) for matrix in (self.K, self.F, self.B))
        return Exact(self.history, K, F, self.steady, B, self.is_constant)

    def advance(self, past: Past, w: State) -> Past:
        newest = self._newest(past.trace)
        if len(self.F) * newest.size < _SMALL_PRODUCT:
            decayed = sum(self.F[:, k, None, None] * newest[None, k] for k in range(len(self.F)))
        else:
            decayed = jnp.tensordot(self.F, newest, 1)
        trace = decayed + self.B[:, :, None] * self._newest(past.features)[None, None]
        if self.is_constant:
            trace = self.history.delay(past.trace, trace)
        return Past(None, times(self.F, past.natural) + w, trace)

    def _newest(self, columns: Array) -> Array:
        # In a constant loop each lag's derivative is the newest one delayed, and need not meet F.
        return self.history.newest(columns) if self.is_constant else columns

    def _effect(self, past: Past, policy: Policy) -> State:
        return past.trace.reshape(len(self.F), -1) @ policy.ravel()

    def echo(self, past: Past, gain: Gain) -> Features:
        return gain.T.ravel() @ past.trace.reshape(gain.size, -1) / len(gain)


class Truncated(Counterfactual):
    """Convolves the last `horizon` actions with `F^j B`. A step costs `horizon H n m`.

    With `expiry`, which is `F^horizon`, older disturbances are forgotten too. The state is then
    the one reached from zero in `horizon` transitions, as in the paper.
    """

    responses: Float[Array, "rows m n"]  # oldest first
    expiry: Float[Array, "n n"] | None

    @property
    def _rows(self) -> int:
        """The ring has a row for each step of the horizon, and one for the present."""
        return len(self.responses)

    def init(self) -> Past:
        return self._rest(jnp.ones(self._rows, self.F.dtype))._replace(row=jnp.int32(0))

    def opened(self, past: Past, features: Features) -> Past:
        # XLA updates a buffer in place only if the step's reads all follow the write.
        assert past.row is not None
        trace = put(past.trace, features, past.row)
        return past._replace(features=features, trace=trace)

    def advance(self, past: Past, w: State) -> Past:
        assert past.row is not None
        natural = times(self.F, past.natural) + w
        if self.expiry is not None:
            natural -= self.expiry @ past.trace[(past.row + 2) % self._rows, : len(w)]
        row = jax.lax.rem(past.row + 1, jnp.int32(self._rows))
        return Past(None, natural, past.trace, row)

    def _effect(self, past: Past, policy: Policy) -> State:
        if len(policy) * past.trace.size < _FEW_VECTORS:
            actions = jnp.stack([past.trace @ row for row in policy], axis=1)
        else:
            actions = past.trace @ policy.T
        assert past.row is not None
        oldest_first = jnp.roll(actions, -1 - past.row, axis=0)
        return oldest_first.ravel() @ self.responses.reshape(actions.size, -1)

    def echo(self, past: Past, gain: Gain) -> Features:
        assert past.row is not None
        return jnp.roll(jnp.tensordot(self.responses, gain), 1 + past.row) @ past.trace / len(gain)


@settled
@compiled
def exact(system: LinearSystem, K: Gain, history: History) -> Exact:
    if (steps := shortest([system.steps, covered_steps((K, 2))])) is None:
        F = system.A - system.B @ K
        steady = solve(jnp.eye(len(F), dtype=F.dtype) - F, system.B)
        return Exact(history, K, F, steady, system.B, is_constant=True)
    # A loop that varies has no steady state, so its offset counts from the first step.
    F = jax.vmap(lambda t: system.at(t).A - system.at(t).B @ at_step(K, 2, t))(jnp.arange(steps))
    return Exact(history, K, F, jnp.zeros_like(at_step(system.B, 2, 0)), system.B, False)


@settled
@compiled
def truncated(
    system: LinearSystem, K: Gain, history: History, horizon: int, expires: bool
) -> Truncated:
    F = as_time_invariant(system).A - system.B @ K
    responses = impulse_response(F, system.B, horizon)[::-1].mT
    responses = jnp.pad(responses, ((0, 1), (0, 0), (0, 0)))  # the present action has none yet
    expiry = jnp.linalg.matrix_power(F, horizon) if expires else None
    return Truncated(history, K, F, responses.sum(axis=0).T, responses, expiry)


def cheapest(system: LinearSystem, model: QuadraticModel, history: History) -> Counterfactual:
    """Truncate if that is less work and the tail is known to be negligible; else be exact."""
    n, m, H = system.state_dim, system.action_dim, history.memory
    # The horizon at which the work is equal. A matrix product's multiplications come cheaper.
    break_even = int(n * m * (1 + n / (4 * H)) / (1 + m / 8))
    if break_even > H + 1 and system.steps is None and not is_traced((system, model)):
        tails = np.asarray(_tails(system, model, 4 * break_even))
        # A short ladder of horizons, so that similar plants share their compiled code.
        for rung in range(int(2 * math.log2(break_even / (H + 1))) + 1):
            horizon = int((H + 1) * 2 ** (rung / 2))
            if tails[horizon] <= _NEGLIGIBLE_TAIL:
                return truncated(system, model.K, history, horizon, expires=False)
    return exact(system, model.K, history)


@settled
@compiled
def _tails(system: LinearSystem, model: QuadraticModel, length: int) -> Float[Array, " length"]:
    """For each horizon, the largest share of an input's summed response that lies beyond it."""
    responses = impulse_response(system.A - system.B @ model.K, system.B, length)
    # The root of the cost to go is a norm that feels every later step, even beyond `length`.
    sizes = jnp.sqrt(jnp.abs(jnp.einsum("jia,ik,jka->ja", responses, model.P, responses)))
    beyond = jnp.cumsum(sizes[::-1], axis=0)[::-1]
    return jnp.max(jnp.where(beyond > 0, beyond / beyond[:1], 0), axis=1)
