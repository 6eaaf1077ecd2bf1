"""A batch of runs that differ in their plant, disturbance, first state or key."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jaxctrl.base.checks import as_array, as_count, as_key
from jaxctrl.base.errors import InputError, explained
from jaxctrl.base.tracing import as_pytree_function
from jaxctrl.core.controller import Controller
from jaxctrl.core.disturbance import Disturbance, required_key
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import System

_DRAWS = 32


class Scenarios(eqx.Module):
    """Arguments of `rollout`: shared by all the runs, listed for each, or drawn from a key."""

    shared: dict[str, Any]
    listed: dict[str, Any]
    drawn: dict[str, Any]
    key: PRNGKeyArray | None
    count: int = eqx.field(static=True)

    def __init__(self, system: Any, w: Any, x0: Any, key: Any, count: int | None, **shared: Any):
        self.shared, self.listed, self.drawn = shared, {}, {}
        self.key = None if key is None else as_key(key)
        for name, value, rank in ("system", system, None), ("w", w, 2), ("x0", x0, 1):
            if value is None or isinstance(value, System | Disturbance):
                self.shared[name] = value
            elif callable(value):
                required_key(self.key, name)
                self.drawn[name] = as_pytree_function(value, name)
            elif rank is None or _is_list_of(value, Disturbance):
                self.listed[name] = _stacked(value, name)
            else:
                array = as_array(value, name)
                (self.listed if array.ndim > rank else self.shared)[name] = array

        given = {"system": system, "w": w, "x0": x0}
        counts = {name: as_count(len(given[name]), f"{name}'s length", 1) for name in self.listed}
        counts |= {} if count is None else {"scenarios": as_count(count, "scenarios", least=1)}
        if len(set(counts.values())) > 1:
            raise InputError(f"These must give one number of scenarios, but give {counts}.")
        self.count = next(iter(counts.values()), 1 if key is None else _DRAWS)

    def run(self, controller: Controller, iteration: Int[Array, ""], index: Int[Array, ""]) -> Run:
        """One scenario. What is random in it is drawn afresh at each iteration."""
        arguments = self.shared | jax.tree.map(lambda each: each[index], self.listed)
        if self.key is not None:
            key = jax.random.fold_in(jax.random.fold_in(self.key, iteration), index)
            arguments["key"], *keys = jax.random.split(key, 1 + len(self.drawn))
            arguments |= {
                name: self.drawn[name](k) for name, k in zip(sorted(self.drawn), keys, strict=True)
            }
        return rollout(controller=controller, record=(), **arguments)


def _is_list_of(value: Any, kind: type) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(isinstance(member, kind) for member in value)


def _stacked(members: Any, name: str) -> PyTree:
    """A list of plants or disturbances, as one whose leaves have a leading axis."""
    if name == "system" and not _is_list_of(members, System):
        raise InputError("system must be a plant, a list of plants, or a function of a key.")
    with explained(f"The members of {name} must differ only in their numbers."):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
