"""Ready-made plants, from their physics. Parameters are in SI units and may be traced."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_count, read_positive
from jaxctrl.base.errors import InputError
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.models.linear_system import LinearSystem


def double_integrator(dt: Any = None) -> LinearSystem:
    """A unit mass pushed by a force. The state is (position, velocity).

    With `dt` it is sampled exactly. Without, it is the textbook `A = [[1, 1], [0, 1]]`,
    `B = [0, 1]'`.
    """
    if dt is None:
        return LinearSystem([[1, 1], [0, 1]], [[0], [1]])
    return LinearSystem.from_continuous([[0, 1], [0, 0]], [[0], [1]], dt=dt)


@settled
def mass_spring_chain(
    masses: int,
    *,
    mass: Any = 1.0,
    stiffness: Any = 1.0,
    damping: Any = 0.1,
    actuated: Any = None,
    dt: Any = 0.1,
) -> LinearSystem:
    """Masses in a row, joined by springs and dampers. The first is tied to a wall.

    The state is all positions, then all velocities. The actions are forces on the masses listed in
    `actuated`, by default all. `mass`, `stiffness` and `damping` are one number, or one for each
    mass and the link on its wall side.
    """
    count = as_count(masses, "masses", least=1)
    mass, forces = _each(mass, "mass", count), _selection(actuated, "actuated", count)
    stiffness = _each(stiffness, "stiffness", count, or_zero=True)
    damping = _each(damping, "damping", count, or_zero=True)
    return LinearSystem.from_continuous(*_chain(mass, stiffness, damping, forces), dt=dt)


@compiled
def _chain(mass: Array, stiffness: Array, damping: Array, forces: Any) -> tuple[Array, Array]:
    count, inertia = len(forces), mass.reshape(-1, 1)
    stretch = np.eye(count) - np.eye(count, k=-1)
    springs, dampers = (_network(stretch, each) / inertia for each in (stiffness, damping))
    A = jnp.block([[jnp.zeros_like(springs), jnp.eye(count)], [-springs, -dampers]])
    return A, jnp.vstack([jnp.zeros_like(forces), forces / inertia])


@settled
def thermal_building(
    zones: int,
    *,
    capacity: Any = 5e6,
    envelope: Any = 100.0,
    partition: Any = 150.0,
    heated: Any = None,
    dt: Any = 3600.0,
) -> LinearSystem:
    """The heat balance of a row of rooms.

        capacity dT_i/dt = envelope (T_out - T_i) + partition sum_j (T_j - T_i) + 1000 u_i

    The state is each room's temperature, in kelvin above any fixed level. The actions are the
    heating powers, in kilowatts, of the rooms listed in `heated`, by default all. `capacity` (J/K)
    and `envelope` (W/K) are one number or one per room, and `partition` (W/K) one number or one per
    inner wall. An outdoor temperature above the same level enters as `w = (1 - A.sum(1)) T_out`.
    """
    count = as_count(zones, "zones", least=1)
    capacity, heaters = _each(capacity, "capacity", count), _selection(heated, "heated", count)
    envelope = _each(envelope, "envelope", count, or_zero=True)
    partition = _each(partition, "partition", count - 1, or_zero=True)
    return LinearSystem.from_continuous(*_building(capacity, envelope, partition, heaters), dt=dt)


@compiled
def _building(
    capacity: Array, envelope: Array, partition: Array, heaters: Any
) -> tuple[Array, Array]:
    rooms, storage = np.eye(len(heaters)), capacity.reshape(-1, 1)
    losses = _network(rooms, envelope) + _network(np.diff(rooms, axis=0), partition)
    return -losses / storage, 1000 * heaters / storage


def three_state_benchmark() -> LinearSystem:
    """Three weakly coupled, slightly unstable states, each with its own input.

    From Dean, Mania, Matni, Recht and Tu, "On the Sample Complexity of the Linear Quadratic
    Regulator", where the cost has `Q = 0.001 I` and `R = I`.
    """
    return LinearSystem(1.01 * np.eye(3) + 0.01 * (np.eye(3, k=1) + np.eye(3, k=-1)), np.eye(3))


def _each(value: Any, name: str, count: int, or_zero: bool = False) -> Float[Array, "*count"]:
    return read_positive(value, name, (), (count,), or_zero=or_zero)


def _network(differences: np.ndarray, strengths: Array) -> Float[Array, "count count"]:
    """The Laplacian of links that each resist one row of `differences`."""
    return jnp.matmul(differences.T, strengths.reshape(-1, 1) * differences)


def _selection(indices: Any, name: str, count: int) -> np.ndarray:
    try:
        return np.eye(count)[:, slice(None) if indices is None else np.atleast_1d(indices)]
    except IndexError:
        raise InputError(f"{name} must list indices below {count}, but is {indices}.") from None
