"""The action that holds a plant still."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxctrl.base.batching import when
from jaxctrl.base.checks import read_array
from jaxctrl.base.errors import InputError, is_violated, nan_unless
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.shortcuts import change_in
from jaxctrl.base.tracing import cast, compiled, constant, float_dtype, precise
from jaxctrl.core.system import Action, Observation, State, System, as_system
from jaxctrl.linalg.box import pushed_out
from jaxctrl.linalg.dense import pseudo_inverse
from jaxctrl.models.saturation import clip, unsaturated

# The drift of an equilibrium is at most this share of the terms that cancel in it.
_BALANCE = 1e-4
# A force like u^2 has no slope at zero, so that is only the first start.
_STARTS = 0, 1, -1
# Far from the root of such a force, each step only halves the distance.
_NEWTON_STEPS = 60
_LENGTHS = 8


def equilibrium(system: System, x: Any, u: Any) -> tuple[State, Action, Observation]:
    """A state at rest, the action that holds it, and what is seen. x and u may be None."""
    n, m = as_system(system).state_dim, system.action_dim
    x = read_array(np.zeros(n, float_dtype(system)) if x is None else x, "x", (n,))
    point, (u, drift), rests = _rest(system, x, None if u is None else read_array(u, "u", (m,)))
    if is_violated(rests):
        raise InputError(
            f"x is not an equilibrium: under u = {u} it moves by {drift} in a step. If another "
            "action holds it, pass that as u. If not, choose a state that the actuators can hold, "
            "or follow a trajectory with ilqr or MPC."
        )
    return point


@compiled
def _rest(system: System, x: State, u: Action | None) -> tuple[tuple, tuple, Bool[Array, ""]]:
    """The result, what to report if the plant does not rest, and whether it does."""
    system, x, u = cast((system, x, u), float_dtype((system, x, u)))
    u = _holding_action(system, x) if u is None else system.actuate(u)
    y = system.observe(x, u if system.observes == "late output" else None, jnp.int32(0))
    rests = _rests(system, x, u)
    return nan_unless(rests, (x, u, y)), (u, _drift(system, x, u)), rests


def _drift(system: System, x: State, u: Action) -> State:
    return system.step(x, u, jnp.zeros_like(x), jnp.int32(0)) - x


def _rests(system: System, x: State, u: Action) -> Bool[Array, ""]:
    by_state, by_action = jax.jacfwd(_drift, (1, 2))(system, x, u)
    terms = jnp.abs(by_state) @ jnp.abs(x) + jnp.abs(by_action) @ jnp.abs(u)
    allowed = _BALANCE * terms + 4 * jnp.finfo(x.dtype).eps * jnp.abs(x)
    return jnp.all(jnp.abs(_drift(system, x, u)) <= jnp.where(jnp.isinf(allowed), 0, allowed))


def _holding_action(system: System, x: State) -> Action:
    starts = jnp.outer(jnp.array(_STARTS, x.dtype), jnp.ones(system.action_dim, x.dtype))
    fixed = constant((system, x))
    ends = jax.vmap(lambda start: _newton(*fixed, start))(starts)
    best = jnp.argmax(jax.vmap(lambda u: _rests(*fixed, u))(ends))
    return _reached(system, x, starts[best], ends[best])


@eqx.filter_custom_jvp
def _reached(system: System, x: State, start: Action, end: Action) -> Action:
    """`end`, with the derivative of its own search, which a start that failed cannot spoil."""
    return end


@_reached.def_jvp
@precise
def _(primals: tuple, tangents: tuple) -> tuple[Action, Action]:
    return _reached(*primals), change_in(_newton, primals[:3], tangents[:3])


def _newton(system: System, x: State, start: Action) -> Action:
    """Gauss-Newton steps on the drift, in the actions that no limit stops."""
    limits, lengths = unsaturated(system)[1], 0.5 ** jnp.arange(_LENGTHS, dtype=x.dtype)

    def improve(u: Action) -> tuple[Action, Bool[Array, ""]]:
        """The next action, and whether this one's drift was more than rounding."""
        drift, B = _drift(system, x, u), jax.jacfwd(_drift, 2)(system, x, u)
        unit = inverse_root(jnp.sum(B**2, axis=0))
        if limits is not None:
            unit = jnp.where(pushed_out(u, drift @ B, *limits), 0, unit)
        step = unit * (pseudo_inverse(B * unit[None]) @ drift)
        # A full step can leave the domain of a force like sqrt(u).
        trials = jax.vmap(lambda length: clip(u - length * step, limits))(lengths)
        drifts = jax.vmap(_drift, (None, None, 0))(*constant((system, x, trials)))
        rounding = 4 * jnp.finfo(x.dtype).eps * (jnp.abs(x) + jnp.abs(B) @ jnp.abs(u))
        return trials[jnp.argmax(jnp.isfinite(drifts).all(axis=1))], (abs(drift) > rounding).any()

    def iterate(_: int, last: tuple[Action, Array]) -> tuple[Action, Array]:
        return when(last[1], lambda: improve(last[0]), last)

    first = clip(start, limits), jnp.bool_(True)
    return system.actuate(jax.lax.fori_loop(0, _NEWTON_STEPS, iterate, first)[0])
