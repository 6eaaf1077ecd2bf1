"""Any Equinox module as a controller."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxctrl.base.checks import as_array, is_listed_array
from jaxctrl.base.errors import InputError, explained
from jaxctrl.base.tracing import Packed, as_pytree_function
from jaxctrl.core.controller import Controller
from jaxctrl.core.system import Action, Observation, Time


class ModuleController(Controller):
    """`u = module(y)`, or with a memory `u, memory = module(y, memory)`.

    Its only leaves are arrays, so plain `jit`, `vmap` and `grad` take it whole.

    Args:
        module: an Equinox module or a function, of the state or of an output seen before acting.
        memory: the first memory, which is any pytree of arrays. They become floats, but for Python
            integers and JAX's own integers, bools and keys.
    """

    _module: Packed
    memory: PyTree

    def __init__(self, module: Callable[..., Any], memory: PyTree = None):
        self._module = Packed(as_pytree_function(module, "module"))
        self.memory = jax.tree.map(_as_memory, memory, is_leaf=is_listed_array)

    @classmethod
    def recurrent(cls, cell: Any, readout: Callable[..., Any]) -> "ModuleController":
        """`h = cell(y, h)` and `u = readout(h)`, from h = 0, for a `GRUCell` or an `LSTMCell`."""
        if not hasattr(cell, "hidden_size"):
            raise InputError("cell has no hidden_size. Use ModuleController(module, memory).")
        zero = jnp.zeros(cell.hidden_size)
        first = (zero, zero) if isinstance(cell, eqx.nn.LSTMCell) else zero
        return cls(_Recurrent(cell, readout), first)

    @property
    def module(self) -> Any:
        return self._module.unpacked()

    @property
    def trainable(self) -> PyTree:
        return self._module

    def init(self) -> PyTree:
        return self.memory

    def act(self, state: PyTree, observation: Observation, t: Time) -> tuple[Action, PyTree]:
        memory = ", with no memory" if state is None else " and its memory"
        with explained(
            f"The module failed on an observation of shape {observation.shape}{memory}."
        ):
            result = self.module(observation, *(() if state is None else (state,)))
        if state is None:
            return result, None
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError(
                "A module with a memory must return (action, memory). For a bare cell, use "
                "ModuleController.recurrent(cell, readout)."
            )
        return result


def _as_memory(value: Any) -> Array:
    is_exact = isinstance(value, int | jax.Array) and not eqx.is_inexact_array(value)
    return jnp.asarray(value) if is_exact else as_array(value, "memory", allow="inf")


class _Recurrent(eqx.Module):
    cell: Callable[..., Any]
    readout: Callable[..., Any]

    def __call__(self, observation: Observation, memory: PyTree) -> tuple[Action, PyTree]:
        memory = self.cell(observation, memory)
        return self.readout(jax.tree.leaves(memory)[0]), memory
