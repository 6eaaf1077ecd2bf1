"""The exact expected cost of a linear closed loop."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxctrl.base.checks import as_count, check_covers
from jaxctrl.base.errors import InputError
from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.numerics import RunningSum
from jaxctrl.base.schedules import at_step
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.controllers.quadratic import is_quadratic
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import Cost, Scalar, as_any_cost
from jaxctrl.core.disturbance import Disturbance, Signal
from jaxctrl.core.loop import LoopState, advance, check_fit, terminal_cost
from jaxctrl.core.system import Action, Observation, State, Time
from jaxctrl.linalg.accuracy import Error, accurate
from jaxctrl.linalg.dense import Square, product, substitute
from jaxctrl.linalg.lyapunov import checked_lyapunov
from jaxctrl.models.linear_system import LinearSystem, as_linear_system
from jaxctrl.models.noise import GaussianNoise, as_noise

_UNSTABLE = (
    "The controller does not stabilise the loop, its own state included, so there is no long run. "
    "If the mode at fault is never excited, as with a redundant integrator, pass steps."
)


@settled
def expected_cost(
    system: LinearSystem,
    controller: Controller,
    cost: Any,
    noise: GaussianNoise,
    *,
    steps: int | None = None,
) -> Scalar:
    """The mean cost of `rollout(system, controller, cost, noise)`, without sampling.

    With `steps` it is the total, terminal cost included. Without, it is the average a step in the
    long run, on which the prior has no effect. It is differentiable in all four arguments.

    The cost must be quadratic and the controller linear: a gain, LQR, LQG, H-infinity, a PID
    without limits, a disturbance-action policy, or your own with `is_linear` set.

    Raises:
        StabilityError: without `steps`, the loop is unstable. NaN under a transformation.
    """
    check_fit(as_linear_system(system), controller)
    cost, noise = as_any_cost(cost), as_noise(noise)
    if not is_quadratic(cost):
        raise InputError("expected_cost needs a QuadraticCost. For another, average rollouts.")
    if not controller.is_linear:
        name = type(controller).__name__
        raise InputError(f"This {name} is not linear, so it has no formula. Average rollouts.")
    parts = {"system": system, "controller": controller, "cost": cost, "noise": noise}
    steps = None if steps is None else as_count(steps, "steps")
    check_covers(steps, {name: part.steps for name, part in parts.items()})
    explain = _UNSTABLE if steps is None else "The expected cost overflowed. Stabilise the plant."
    return accurate(*_expectation(_Loop(**parts), steps), lambda: explain)


class _Draws(Disturbance):
    """The noise around step `t`: its w, and the sensor's error before it and after it."""

    t: Time
    w: State
    errors: tuple[Observation | None, Observation | None]

    def step(self, state: None, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, None]:
        return self.w, None

    def corrupt(self, state: None, observation: Observation, t: Time) -> Observation:
        before, after = self.errors
        if before is None or after is None:
            return observation
        return observation + jnp.where(t == self.t, before, after)


class _Moments(NamedTuple):
    """Of the plant's state, the sensor's present error and the controller's state, together."""

    mean: tuple[State, Observation | None, PyTree]
    covariance: Square


class _Loop(NamedTuple):
    system: LinearSystem
    controller: Controller
    cost: Cost
    noise: GaussianNoise

    def start(self) -> _Moments:
        _, measurement, x, prior = self._noise()
        error = (
            None if self.noise.measurement is None else jnp.zeros(measurement.shape[-1], x.dtype)
        )
        mean = cast((x, error, self.controller.init()), x.dtype)
        blocks = [prior] if error is None else [prior, at_step(measurement, 2, 0)]
        covariance = jax.scipy.linalg.block_diag(*blocks)
        return _Moments(mean, jnp.pad(covariance, (0, len(_flat(mean)[0]) - len(covariance))))

    def _noise(self) -> tuple[Array, ...]:
        system = self.system
        return self.noise.moments(system.state_dim, system.observation_dim, system.A.dtype)

    def step(self, now: _Moments, t: Time) -> tuple[Any, Square, Square, Scalar]:
        """The next mean, the transition, the covariance that noise adds, and the mean cost."""
        process, measurement, *_ = self._noise()
        point, rebuild = _flat(now.mean)
        n, p = self.system.state_dim, 0 if now.mean[1] is None else len(now.mean[1])

        def affine(point: Array, draws: Array) -> tuple[tuple[Array, Array], Any]:
            x, error, learned = rebuild(point)
            source = _Draws(t, draws[:n], (error, draws[n:] if p else None))
            loop = LoopState(t, x, learned, None, None)
            loop, step = advance(self.system, self.controller, self.cost, source, loop)
            after = loop.x, source.errors[1], loop.controller_state
            charged = step.observation if self.cost.on_outputs else x, step.action
            return (_flat(after)[0], jnp.concatenate(charged)), (after, step.cost)

        still = jnp.zeros(n + p, point.dtype)
        ((F, G), (H, _)), (mean, at_mean) = jax.jacfwd(affine, (0, 1), has_aux=True)(point, still)
        blocks = at_step(process, 2, t), at_step(measurement, 2, t + 1)[:p, :p]
        weights = self.cost.quadratic_weights(t)
        assert weights is not None
        # Grouped so that, with constant parts, the products are taken once and not at each step.
        spread = jnp.sum(product(H.T, weights, H) * now.covariance)
        return mean, F, product(G, jax.scipy.linalg.block_diag(*blocks), G.T), at_mean + spread

    def at_end(self, end: _Moments, t: Time) -> Scalar:
        """The mean terminal cost."""
        point, rebuild = _flat(end.mean)

        def charge(point: Array) -> Scalar:
            x, error, learned = rebuild(point)
            source, loop = _Draws(t, x, (error, error)), LoopState(t, x, learned, None, None)
            return terminal_cost(self.system, self.cost, source, loop)

        return charge(point) + jnp.sum(jax.hessian(charge)(point) * end.covariance) / 2


def _flat(tree: PyTree) -> tuple[Float[Array, " size"], Any]:
    """The floating-point leaves as one vector, and the way back. Flags are not random."""
    numbers, rest = eqx.partition(tree, eqx.is_inexact_array)
    vector, unravel = ravel_pytree(numbers)
    return vector, lambda vector: eqx.combine(unravel(vector), rest)


@compiled
def _expectation(loop: _Loop, steps: int | None) -> tuple[Scalar, Error]:
    loop = cast(loop, float_dtype(loop.system))
    if steps is None:
        return _long_run(loop)

    def step(carry: tuple[_Moments, RunningSum], t: Time) -> tuple[tuple, None]:
        now, total = carry
        mean, F, added, cost = loop.step(now, t)
        covariance = product(F, now.covariance, F.T) + added
        return (_Moments(mean, covariance), total.add(cost)), None

    start = loop.start(), RunningSum.zeros((), loop.system.A.dtype)
    (end, paid), _ = hot_loop(lambda: jax.lax.scan(step, start, jnp.arange(steps, dtype=jnp.int32)))
    total = paid.total + loop.at_end(end, jnp.int32(steps))
    return total, jax.lax.stop_gradient(0 * total)


@jax.custom_jvp
def _without_rows(F: Square, held: Array) -> Square:
    return jnp.where(held[:, None], 0, F)


@_without_rows.defjvp
def _(primals: tuple[Square, Array], tangents: tuple[Square, Array]) -> tuple[Square, Square]:
    # A change to such a row, as from ki = 0, brings a marginal mode to life. That has no slope.
    return _without_rows(*primals), tangents[0] * jnp.where(primals[1][:, None], jnp.nan, 1)


def _long_run(loop: _Loop) -> tuple[Scalar, Error]:
    # A controller may treat its first step apart, so the loop is linearised at the second.
    start, t = loop.start(), jnp.int32(1)
    now = start._replace(mean=loop.step(start, t - 1)[0])
    following, F, added, _ = loop.step(now, t)
    (point, rebuild), identity = _flat(now.mean), jnp.eye(len(F), dtype=F.dtype)
    drift = _flat(following)[0] - point
    # An entry of the controller's state that nothing changes is a constant, not a marginal mode.
    held = jnp.all((identity == F) & (added == 0), axis=1) & (drift == 0)
    held &= jnp.arange(len(F)) >= loop.system.state_dim
    F = _without_rows(F, held)
    covariance, error, _ = checked_lyapunov(F.T, added)
    mean = rebuild(point + substitute(identity - F, drift[:, None])[:, 0])
    return loop.step(_Moments(mean, covariance), t)[3], error
