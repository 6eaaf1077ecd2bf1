"""A plant given by a step function or a differential equation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxctrl.base.checks import as_array, as_count, as_positive, is_listed_array, with_shape
from jaxctrl.base.errors import InputError, checked, explained, is_traced
from jaxctrl.base.tracing import Packed, as_pytree_function, cast, compiled, constant
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import Action, Observation, Observes, State, System, Time
from jaxctrl.linalg.lyapunov import is_stable

Function = Callable[..., Any]


class _Continuous(NamedTuple):
    """How `from_continuous` tells the constructor that its function is an ODE."""

    ode: Function
    substeps: int


class NonlinearSystem(System):
    """`x' = step(x, u, t) + w` and `y = output(x, u, t)`, in discrete time.

    Args:
        step: a function, or an Equinox module such as a learned model, whose arrays are leaves.
        state_dim: the size of x.
        action_dim: the size of u.
        params: a pytree of numbers and arrays, which both functions get as a fourth argument.
            `grad` and `vmap` reach them, and new values reuse the compiled code.
        output: what the controller sees; by default the state. Its `u` is None.
        feedthrough: give `output` the action. The output is then seen only after acting.
        dt: records the sample time. To integrate an ODE, use `from_continuous`.
    """

    params: PyTree
    dt: float | Scalar | None
    _functions: Packed
    _dims: tuple[int, int, int] = eqx.field(static=True)
    _observes: Observes = eqx.field(static=True)
    _substeps: int | None = eqx.field(static=True)  # None in discrete time

    def __init__(
        self,
        step: Any,
        state_dim: int,
        action_dim: int,
        *,
        params: PyTree = None,
        output: Function | None = None,
        feedthrough: bool = False,
        dt: Any = None,
    ):
        n, m = as_count(state_dim, "state_dim", least=1), as_count(action_dim, "action_dim")
        if feedthrough and output is None:
            raise InputError("feedthrough describes an output function. Pass output= too.")
        step, self._substeps = step if isinstance(step, _Continuous) else (step, None)
        output = None if output is None else as_pytree_function(output, "output")
        self._functions = Packed((as_pytree_function(step, "step"), output))
        self.params = jax.tree.map(_as_parameter, params, is_leaf=is_listed_array)
        checked_dt = None if dt is None else as_positive(dt, "dt")
        # A NumPy scalar keeps every digit, and is data to `jit`, so a new value reuses the code.
        self.dt = checked_dt if dt is None or is_traced(dt) else np.float64(dt)
        self._observes = "state" if output is None else "late output" if feedthrough else "output"
        p = n if output is None else _output_dim(output, self.params, n, m, feedthrough)
        self._dims = n, m, p

    @classmethod
    def from_continuous(
        cls,
        ode: Function,
        state_dim: int,
        action_dim: int,
        *,
        dt: Any,
        substeps: int | None = None,
        params: PyTree = None,
        output: Function | None = None,
        feedthrough: bool = False,
    ) -> "NonlinearSystem":
        """Sample `dx/dt = ode(x, u, time)`, for an action held over each step of `dt`.

        Both functions get the time in the units of `dt`, in place of the step's index. A step is
        `substeps` of the classical Runge-Kutta method, whose error falls as `substeps^-4`. Keep
        `dt / substeps` well below the fastest time constant. The rest is as in the constructor.

        Raises:
            InputError: `substeps` is left to its default of one, but `dt` is longer than a time
                constant of the plant at the origin.
        """
        count = 1 if substeps is None else as_count(substeps, "substeps", least=1)
        dt = as_positive(dt, "dt") if dt is None else dt  # to refuse it
        options = {"params": params, "output": output, "feedthrough": feedthrough, "dt": dt}
        ode = as_pytree_function(ode, "ode")
        system = cls(_Continuous(ode, count), state_dim, action_dim, **options)
        error = InputError(
            "dt is longer than this plant's fastest time constant at the origin, so a single "
            "step would be wrong. Pass substeps, so that dt / substeps is well below it."
        )
        return checked(system, _is_slow_at_rest(system), error) if substeps is None else system

    @property
    def function(self) -> Function:
        """The step function or the ODE, as it was given."""
        return self._functions.unpacked()[0]

    @property
    def state_dim(self) -> int:
        return self._dims[0]

    @property
    def action_dim(self) -> int:
        return self._dims[1]

    @property
    def observation_dim(self) -> int:
        return self._dims[2]

    @property
    def observes(self) -> Observes:
        return self._observes

    def step(self, x: State, u: Action, w: State, t: Time) -> State:
        if self._substeps is None:
            return self._evaluate(x, u, t) + w
        dt, count = jnp.asarray(self.dt, x.dtype), self._substeps
        return (
            _runge_kutta(lambda x, time: self._evaluate(x, u, time), x, t * dt, dt / count, count)
            + w
        )

    def _evaluate(self, x: State, u: Action, time: Array) -> State:
        value = _call(self.function, "The plant's function", x, u, time, self.params)
        return with_shape(value, "The value of the plant's function", x.shape)

    def observe(self, x: State, u: Action | None, t: Time) -> Observation:
        if self.observes == "state":
            return x
        time = t if self._substeps is None else t * jnp.asarray(self.dt, x.dtype)
        return _output(self._functions.unpacked()[1], x, u, time, self.params)


@compiled
def _is_slow_at_rest(system: NonlinearSystem) -> Array:
    """Whether dt is shorter than every time constant at the origin, as far as they exist there."""
    system, x, u = constant(system), jnp.zeros(system.state_dim), jnp.zeros(system.action_dim)
    with explained(
        "To check that one step in each dt will do, ode was differentiated. Pass substeps."
    ):
        rates = jax.jacrev(system._evaluate)(x, u, jnp.zeros(()))
    return is_stable(jnp.where(jnp.isfinite(rates), rates, 0) * jnp.asarray(system.dt, x.dtype))


def _runge_kutta(
    slope: Callable[[State, Scalar], State], x: State, start: Scalar, h: Scalar, count: int
) -> State:
    def substep(index: Any, x: State) -> State:
        time = start + index * h
        first = slope(x, time)
        second = slope(x + h / 2 * first, time + h / 2)
        third = slope(x + h / 2 * second, time + h / 2)
        fourth = slope(x + h * third, time + h)
        return x + h / 6 * (first + 2 * (second + third) + fourth)

    return substep(0, x) if count == 1 else jax.lax.fori_loop(0, count, substep, x)


def _as_parameter(value: Any) -> Any:
    """Every number is a float, as `grad` needs. An integer array may be an index, and stays."""
    is_index = eqx.is_array(value) and not eqx.is_inexact_array(value)
    return jnp.asarray(value) if is_index else as_array(value, "A leaf of params", allow="inf")


def _call(function: Function, name: str, x: State, u: Any, t: Array, params: PyTree) -> Array:
    extra = () if params is None else (cast(params, x.dtype),)
    arguments = "(x, u, t)" if params is None else "(x, u, t, params)"
    action = " Its u is None unless feedthrough=True." if u is None else ""
    with explained(
        f"{name} failed. It must take {arguments}, which are all traced, so use jax.numpy, and "
        f"return one array.{action}"
    ):
        return jnp.asarray(function(x, u, t, *extra), x.dtype)


def _output(output: Function, x: State, u: Action | None, t: Array, params: PyTree) -> Observation:
    return with_shape(_call(output, "output", x, u, t, params), "The output", ("p",))


def _output_dim(output: Function, params: PyTree, n: int, m: int, feedthrough: bool) -> int:
    x, u = np.zeros(n, np.float32), np.zeros(m, np.float32) if feedthrough else None
    return eqx.filter_eval_shape(_output, output, x, u, np.int32(0), params).shape[0]
