"""Train a controller by differentiating its rollouts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxctrl.analysis.relative_adam import relative_adam
from jaxctrl.analysis.scenarios import Scenarios
from jaxctrl.base.batching import when
from jaxctrl.base.checks import as_array, as_count, is_listed_array
from jaxctrl.base.errors import DivergenceError, InputError, checked, explained
from jaxctrl.base.tracing import as_pytree_function, choose, compiled
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import AdversarialCost, Cost, Scalar
from jaxctrl.core.system import System

Build = Callable[[PyTree], Controller]


class Training(NamedTuple):
    """The result of `train`.

    Attributes:
        parameters: the trained arrays.
        costs: the mean cost before each iteration, and after the last.
        diverged: how many scenarios that mean left out.
    """

    controller: Controller
    parameters: PyTree
    costs: Float[Array, " iterations+1"]
    diverged: Int[Array, " iterations+1"]


def train(
    system: Any,
    controller: Controller | Build,
    cost: Any,
    w: Any,
    *,
    steps: int | None = None,
    key: PRNGKeyArray | None = None,
    x0: Any = None,
    scenarios: int | None = None,
    iterations: int = 300,
    optimizer: optax.GradientTransformation | None = None,
    where: Callable[[Any], PyTree] | None = None,
    parameters: PyTree = None,
) -> Training:
    """Lower the mean total cost of `rollout` over a batch of scenarios.

    `system`, `w` and `x0` are each as in `rollout`; or listed, with one for each scenario; or a
    function that draws one from a key. What is random is drawn afresh at every iteration.

    A scenario that diverges is left out of that iteration. If no finite gradient remains, half of
    the last update is taken back.

    Args:
        controller: the controller to start from, or a function that builds one from `parameters`.
        scenarios: how many runs an iteration averages: as many as are listed, or 32 with a key.
        optimizer: an optax transformation, which receives the mean cost's gradient. The default is
            Adam, with decaying steps whose length it finds for each entry, whatever its units.
        where: picks what to train, like `lambda c: c.K`. By default it is `controller.trainable`.
        parameters: the first argument of the function that builds the controller.

    Raises:
        InputError: the default would train a controller's model of the plant or its cost, or
            the gradient is zero at every iteration.
        DivergenceError: the trained controller diverges in some scenario, or the last gradient is
            not finite. Under a transformation the result is NaN instead.
    """
    if isinstance(controller, Controller) == (parameters is not None):
        raise InputError("Pass a controller, or else a function that builds one and parameters=.")
    if isinstance(controller, Controller):
        parameters, fixed = eqx.partition(controller, _selection(controller, where))
        build = jax.tree_util.Partial(_with_parameters, fixed)
    elif where is not None:
        raise InputError("where picks parts of a controller. All of parameters are trained.")
    else:
        read = functools.partial(as_array, name="parameters")
        parameters = jax.tree.map(read, parameters, is_leaf=is_listed_array)
        build = as_pytree_function(controller, "controller")
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise InputError(f"optimizer must be like optax.adam(1e-2), but is {optimizer!r}.")
    batch = Scenarios(system, w, x0, key, scenarios, cost=cost, steps=steps)
    count = as_count(iterations, "iterations", least=1)
    parameters, costs, diverged, ok, felt = _descend(parameters, build, batch, optimizer, count)
    error = DivergenceError(
        "Training ended with a controller whose run or gradient is not finite in some scenario. "
        "Start from one that stabilises the plant, or use shorter runs or smaller steps."
    )
    flat = InputError(
        "The gradient was zero throughout, so nothing was trained. Excite the plant with w or x0 "
        "for more than one step, and start from a controller whose actions are not all at a limit."
    )
    parameters, costs = checked(checked((parameters, costs), ok, error), felt, flat)
    return Training(build(parameters), parameters, costs, diverged)


def _selection(controller: Controller, where: Callable[[Any], PyTree] | None) -> PyTree:
    """Whether to train each leaf."""
    tags = jax.tree.map(lambda _: object(), controller)
    with explained("where must be a function that picks fields, like lambda c: c.K."):
        picked = tags.trainable if where is None else where(tags)
    parts = jax.tree.leaves(picked, is_leaf=_is_model)
    if where is None and any(map(_is_model, parts)):
        raise InputError(
            f"{type(controller).__name__} holds a model or a cost, from which its other arrays may "
            "follow. Pick what to train with where=, or pass a function that builds the "
            "controller from parameters=."
        )
    chosen = set(map(id, jax.tree.leaves(picked)))
    mask = jax.tree.map(
        lambda tag, x: id(tag) in chosen and eqx.is_inexact_array(x), tags, controller
    )
    if not any(jax.tree.leaves(mask)):
        raise InputError("There is nothing to train: no floating-point array was picked.")
    return mask


def _is_model(node: Any) -> bool:
    return isinstance(node, System | Cost | AdversarialCost)


def _with_parameters(fixed: PyTree, parameters: PyTree) -> Controller:
    return eqx.combine(parameters, fixed)


@compiled
def _descend(
    start: PyTree, build: Build, batch: Scenarios, optimizer: Any, count: int
) -> tuple[PyTree, Array, Array, Array, Array]:
    optimizer = optax.with_extra_args_support(optimizer or relative_adam(start, count))

    def iterate(carry: tuple, iteration: Array) -> tuple[tuple, tuple]:
        point, last_good, state = carry

        def mean_cost(point: PyTree, kept: Bool[Array, " count"]) -> tuple[Scalar, Array]:
            # A diverged run would spoil the gradient even with no weight, so another stands in.
            indices = jnp.where(kept, jnp.arange(batch.count), jnp.argmax(kept))
            controller = build(point)
            runs = jax.vmap(lambda index: batch.run(controller, iteration, index))(indices)
            return jnp.sum(kept * runs.total_cost / kept.sum()), runs.ok

        value, gradient, kept = _over_survivors(mean_cost, point, batch.count)
        slope = optax.tree.norm(gradient, ord="inf")
        finite = jnp.isfinite(value + slope)
        change, advanced = optimizer.update(
            gradient,
            state,
            point,
            value=value,
            grad=gradient,
            value_fn=lambda p: mean_cost(p, kept)[0],
        )
        onward = optax.apply_updates(point, change), point, advanced
        back = jax.tree.map(lambda a, b: (a + b) / 2, point, last_good), last_good, state
        return choose(finite, onward, back), (value, batch.count - kept.sum(), finite, slope != 0)

    # The last pass is there to rate the result, which it leaves as the last good point.
    first, passes = (start, start, optimizer.init(start)), jnp.arange(count + 1)
    (_, trained, _), (costs, diverged, finite, felt) = jax.lax.scan(iterate, first, passes)
    return trained, costs, diverged, finite[-1] & (diverged[-1] == 0), felt.any()


def _over_survivors(mean_cost: Callable, point: PyTree, count: int) -> tuple[Any, ...]:
    """The mean cost and its gradient, evaluated again without any scenarios that diverge."""

    @jax.jit  # traced once, for its shapes and for the loop
    def evaluate(kept: Array) -> tuple:
        (value, ok), gradient = jax.value_and_grad(mean_cost, has_aux=True)(point, kept)
        return value, gradient, kept & ok, (kept & ok).any() & ~ok.all()

    everyone = jnp.ones(count, bool)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, everyone)[:2])
    first = *blank, everyone, jnp.bool_(True)

    def attempt(_: int, last: tuple) -> tuple:
        return when(last[3], lambda: evaluate(last[2]), last)

    return jax.lax.fori_loop(0, 2, attempt, first)[:3]
