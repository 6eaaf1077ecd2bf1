"""Learners that follow the raw gradient: any optax optimiser, and projected gradient descent."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from jaxctrl.base.checks import as_array, as_count, as_positive, with_shape
from jaxctrl.base.errors import DivergenceError, checked
from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.tracing import as_pytree_function, compiled
from jaxctrl.controllers.online.features import Policy
from jaxctrl.controllers.online.learner import IdealCost, Learner, Outcome


class OptaxLearner(Learner):
    """Hands the ideal cost's gradient to an optax transformation."""

    recipe: "_Recipe" = eqx.field(static=True)

    def __init__(self, optimizer: optax.GradientTransformation):
        self.recipe = _Recipe(optimizer)

    def init(self, policy: Policy) -> tuple[Policy, optax.OptState]:
        return policy, self.recipe.optimizer.init(policy)

    def policy(self, state: tuple[Policy, optax.OptState]) -> Policy:
        return state[0]

    def update(self, state: Any, loss: IdealCost, outcome: Outcome) -> PyTree:
        policy, moments = state
        gradient = loss.gradient(policy)
        change, moments = self.recipe.optimizer.update(
            gradient, moments, policy, value=loss(policy), grad=gradient, value_fn=loss
        )
        return optax.apply_updates(policy, change), moments


class _Recipe:
    """An optimiser that equals another built from the same settings, so `jit` reuses its code."""

    def __init__(self, optimizer: optax.GradientTransformation):
        self.optimizer = optax.with_extra_args_support(optimizer)
        self._settings = _settings(optimizer)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Recipe) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(self._settings)


def _settings(value: Any, enclosing: tuple[Any, ...] = ()) -> Hashable:
    """Optax's closures by their code and contents, numbers by value, and the rest by identity."""
    if isinstance(value, int | float | str | None):
        return type(value), value
    if isinstance(value, tuple | list):
        return type(value), *(_settings(item, enclosing) for item in value)
    is_closure = isinstance(value, FunctionType) and value.__module__.startswith("optax.")
    if is_closure and value not in enclosing:
        contents = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _settings([value.__defaults__, *contents], (*enclosing, value))
    return id(value)


class ProjectedDescent(Learner):
    """`x <- project(x - step_size gradient)`: the update of Algorithms 1 and 2."""

    step_size: Float[Array, ""]
    project: Callable[[Array], Array] | None

    def __init__(self, step_size: Any, project: Callable[[Array], Array] | None = None):
        self.step_size = as_positive(step_size, "step_size", or_zero=True)
        self.project = None if project is None else as_pytree_function(project, "project")

    def descend(self, x: Array, gradient: Array) -> Array:
        x = x - self.step_size.astype(x.dtype) * gradient
        return x if self.project is None else self.project(x)

    def init(self, policy: Policy) -> Policy:
        return policy

    def policy(self, state: Policy) -> Policy:
        return state

    def update(self, state: Policy, loss: IdealCost, outcome: Outcome) -> Policy:
        # A kernel of its own, as a projection's SVD keeps the whole loop from being one.
        return self.descend(state, hot_loop(lambda: loss.gradient(state)))


class Plays(NamedTuple):
    """The point played at each step, and the loss suffered there."""

    points: Float[Array, "T ..."]
    losses: Float[Array, " T"]


def ogd_with_memory(
    loss: Callable[[Array, Array], Array],
    x0: Any,
    *,
    steps: int,
    memory: int,
    step_size: Any,
    project: Callable[[Array], Array] | None = None,
) -> Plays:
    """Online gradient descent for losses that depend on recent plays (the paper's Algorithm 2).

    At step t the learner suffers `loss(window, t)`, where `window` stacks its last `memory + 1`
    plays, oldest first. It then steps against the gradient of `x -> loss([x, ..., x], t)`.

    Args:
        loss: convex when all the plays in its window are equal.
        x0: the first play, which also stands for those before it.
        steps: the number of plays.
        memory: how many earlier plays the loss reads.
        step_size: of order `1 / sqrt(steps)` for the regret bound.
        project: the projection onto the feasible set, if there is one.

    Raises:
        DivergenceError: a loss was not finite. Under a transformation the result is NaN.
    """
    learner, x0 = ProjectedDescent(step_size, project), as_array(x0, "x0")
    sizes = as_count(steps, "steps"), as_count(memory, "memory")
    plays = _play(learner, as_pytree_function(loss, "loss"), x0, *sizes)
    error = DivergenceError(
        "The losses stopped being finite. Lower step_size or give a projection."
    )
    return checked(plays, jnp.isfinite(plays.losses), error)


@compiled
def _play(learner: ProjectedDescent, loss: Any, x0: Array, steps: int, memory: int) -> Plays:
    def held(x: Array) -> Array:
        return jnp.broadcast_to(x, (memory + 1, *x.shape))

    def step(window: Array, t: Array) -> tuple[Array, Plays]:
        suffered = with_shape(jnp.asarray(loss(window, t)), "The loss", ())
        x = learner.descend(window[-1], jax.grad(lambda x: loss(held(x), t))(window[-1]))
        return jnp.concatenate([window[1:], x[None]]), Plays(window[-1], suffered)

    return jax.lax.scan(step, held(x0), jnp.arange(steps))[1]
