"""A batch of runs that differ in their plant, disturbance, first state or key."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxctrl.base.checks import as_array, as_count, as_key
from jaxctrl.base.errors import InputError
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
            elif rank is None:
                self.listed[name] = _stacked(value)
            else:
                array = as_array(value, name)
                (self.listed if array.ndim > rank else self.shared)[name] = array

        counts = {name: len(jax.tree.leaves(value)[0]) for name, value in self.listed.items()}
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


def _stacked(plants: Any) -> System:
    """A list of plants, as one whose leaves have a leading axis."""
    is_list = isinstance(plants, list | tuple) and all(isinstance(x, System) for x in plants)
    if not is_list or not plants:
        raise InputError("system must be a plant, a list of plants, or a function of a key.")
    try:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *plants)
    except (TypeError, ValueError) as error:
        raise InputError(f"The plants must differ only in their numbers. {error}") from None
