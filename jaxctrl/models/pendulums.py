"""The pendulum and the cart-pole. Parameters are in SI units and may be traced.

An angle is zero upright and pi hanging, so the origin is the equilibrium to balance at. It is not
wrapped: a full turn adds 2 pi.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxctrl.base.checks import as_count, as_positive
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.tracing import settled
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import Action, State
from jaxctrl.models.nonlinear_system import Function, NonlinearSystem


class Pendulum(NamedTuple):
    mass: Scalar
    length: Scalar
    damping: Scalar
    gravity: Scalar


class CartPole(NamedTuple):
    cart_mass: Scalar
    pole_mass: Scalar
    length: Scalar
    friction: Scalar
    gravity: Scalar


@settled
def pendulum(
    *,
    mass: Any = 1.0,
    length: Any = 1.0,
    damping: Any = 0.0,
    gravity: Any = 9.81,
    dt: Any = 0.05,
    substeps: int = 1,
    output: Function | None = None,
) -> NonlinearSystem:
    """A point mass on a light rod, turned by a torque. The state is (angle, angular velocity).

        mass length^2 angle'' = mass gravity length sin(angle) - damping angle' + u

    `output(x, u, time, params)` is an optional sensor.
    """
    p = Pendulum(
        as_positive(mass, "mass"),
        as_positive(length, "length"),
        as_positive(damping, "damping", or_zero=True),
        as_positive(gravity, "gravity", or_zero=True),
    )
    rate = jnp.sqrt(p.gravity / p.length) + p.damping / (p.mass * p.length**2)
    return _sampled(_pendulum, 2, p, rate, dt, substeps, output)


def _pendulum(x: State, u: Action, time: Scalar, p: Pendulum) -> State:
    angle, spin = x
    torque = p.mass * p.gravity * p.length * jnp.sin(angle) - p.damping * spin + u[0]
    return jnp.stack([spin, torque / (p.mass * p.length**2)])


@settled
def cart_pole(
    *,
    cart_mass: Any = 1.0,
    pole_mass: Any = 0.1,
    length: Any = 0.5,
    friction: Any = 0.0,
    gravity: Any = 9.81,
    dt: Any = 0.05,
    substeps: int = 1,
    output: Function | None = None,
) -> NonlinearSystem:
    """A point mass on a light rod, hinged to a cart that a force pushes along a rail.

    The state is (position, angle, velocity, angular velocity), and a positive angle leans toward
    positive positions. With M the cart's mass, m the pole's, l its length, s the position and a
    the angle,

        (M + m) s'' + m l (a'' cos a - a'^2 sin a) = u - friction s'
        l a'' + s'' cos a = gravity sin a

    `output(x, u, time, params)` is an optional sensor.
    """
    p = CartPole(
        as_positive(cart_mass, "cart_mass"),
        as_positive(pole_mass, "pole_mass", or_zero=True),
        as_positive(length, "length"),
        as_positive(friction, "friction", or_zero=True),
        as_positive(gravity, "gravity", or_zero=True),
    )
    swing = jnp.sqrt((1 + p.pole_mass / p.cart_mass) * p.gravity / p.length)
    return _sampled(_cart_pole, 4, p, swing + p.friction / p.cart_mass, dt, substeps, output)


def _cart_pole(x: State, u: Action, time: Scalar, p: CartPole) -> State:
    _, angle, velocity, spin = x
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    pull = p.pole_mass * sin * (p.length * spin**2 - p.gravity * cos)
    acceleration = (u[0] - p.friction * velocity + pull) / (p.cart_mass + p.pole_mass * sin**2)
    turning = (p.gravity * sin - acceleration * cos) / p.length
    return jnp.stack([velocity, spin, acceleration, turning])


def _sampled(
    ode: Function, n: int, params: Any, rate: Scalar, dt: Any, substeps: int, output: Any
) -> NonlinearSystem:
    """The plant, unless its fastest mode, of this `rate`, is too fast for the integrator."""
    substeps = as_count(substeps, "substeps", least=1)
    system = NonlinearSystem.from_continuous(
        ode, n, 1, dt=dt, substeps=substeps, params=params, output=output
    )
    error = InputError(
        "dt / substeps is longer than this plant's fastest time constant, so the integration "
        "would be wrong. Raise substeps."
    )
    return checked(system, rate * jnp.asarray(system.dt) <= substeps, error)
