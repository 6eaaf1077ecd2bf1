"""Branches and loops that stay cheap under `vmap`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from jaxctrl.base.shortcuts import shortcut
from jaxctrl.base.tracing import choose, precise

Result = TypeVar("Result")


def only_if(condition: Bool[Array, ""], update: Callable[[Result], Result], tree: Result) -> Result:
    """`update(tree)` if the condition holds. Unlike `cond`, it copies nothing when it does not."""
    return jax.lax.fori_loop(0, condition.astype(int), lambda _, tree: update(tree), tree)


@custom_vmap
def in_any_run(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether a condition holds anywhere in a `vmap`. A `cond` on it stays a real branch."""
    return condition


@in_any_run.def_vmap
def _(size: int, batched: Any, condition: Bool[Array, " batch"]) -> tuple[Bool[Array, ""], bool]:
    return in_any_run(jnp.any(condition)), False


@custom_vmap
def _in_this_run(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """A condition that holds in some run. Outside a `vmap` it is thus a constant."""
    return jnp.bool_(True)


@_in_this_run.def_vmap
def _(size: int, batched: Any, condition: Bool[Array, " batch"]) -> tuple[Array, bool]:
    return condition, True


def when(condition: Bool[Array, ""], compute: Callable[[], Result], otherwise: Result) -> Result:
    """`compute()` if the condition holds. Under `vmap` it is skipped unless some run needs it."""
    return jax.lax.cond(
        in_any_run(condition),
        lambda: choose(_in_this_run(condition), compute(), otherwise),
        lambda: otherwise,
    )


def revised(condition: Bool[Array, ""], update: Callable[[Result], Result], tree: Result) -> Result:
    """`when`, for a tree that is too large to copy each time that the condition fails."""
    update = eqx.filter_closure_convert(update, tree)
    return shortcut(_in_place, _reversible)(condition, update, tree)


def _in_place(condition: Array, update: Callable[[Result], Result], tree: Result) -> Result:
    def once(tree: Result) -> Result:
        # The barrier stops XLA from lifting work out of the loop, where it would always be done.
        tree = jax.lax.optimization_barrier(tree)
        return choose(_in_this_run(condition), update(tree), tree)

    return only_if(in_any_run(condition), once, tree)


def _reversible(condition: Array, update: Callable[[Result], Result], tree: Result) -> Result:
    return when(condition, lambda: update(tree), tree)


def batched_by(
    rule: Callable[..., Result], function: Callable[..., Result]
) -> Callable[..., Result]:
    """`function`, whose `vmap` is `rule(member, size, shared, rows)`. It has no derivatives.

    `member(shared, row)` is the function of one run. Every result has the batch on axis zero.
    """
    wrapped = custom_vmap(function := precise(function))  # the rule is traced later

    def member(shared: Any, row: Any) -> Result:
        return function(*eqx.combine(row, shared))

    @wrapped.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        rows, shared = eqx.partition(args, tuple(batched))
        result = rule(member, size, shared, rows)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def in_turn_on_cpu(function: Callable[..., Result]) -> Callable[..., Result]:
    """On a CPU, take a `vmap`'s members one after another. The result has no derivatives."""

    def rule(member: Callable[..., Result], size: int, shared: Any, rows: Any) -> Result:
        in_turn = partial(jax.lax.map, partial(in_turn_on_cpu(member), shared))
        together = jax.vmap(partial(member, shared))
        return jax.lax.platform_dependent(rows, cpu=in_turn, default=together)

    return batched_by(rule, function)


def in_turn_if_alone(function: Callable[..., Result]) -> Callable[..., Result]:
    """`in_turn_on_cpu`, unless there are several devices, over which a batch may be spread."""
    return in_turn_on_cpu(function) if jax.device_count() == 1 else function
