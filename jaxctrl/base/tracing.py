"""Compilation at entry points, and the helpers that make user objects safe to trace."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_context
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxctrl.base.errors import InputError, is_traced
from jaxctrl.base.flat import Flat

Args = ParamSpec("Args")
Result = TypeVar("Result")


def precise(function: Callable[Args, Result]) -> Callable[Args, Result]:
    """Use full-precision products, which are not the default on GPUs and TPUs."""

    @wraps(function)
    def wrapper(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapper


def compiled(function: Callable[Args, Result]) -> Callable[Args, Result]:
    """Compile once per shape, with full-precision products."""
    in_full: Callable[..., Result] = precise(function)

    # Like `eqx.filter_jit`, whose own overhead is most of the time of a small eager call.
    def flat_function(flat: Flat) -> Flat:
        args, kwargs = flat.tree()
        return Flat.of(in_full(*args, **kwargs))

    flat_function.__name__ = getattr(function, "__name__", "compiled")
    call = jax.jit(flat_function)

    @wraps(function)
    def wrapper(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        return call(Flat.of((args, kwargs))).tree()

    return wrapper


def settled(function: Callable[Args, Result]) -> Callable[Args, Result]:
    """Run at once when no argument is traced, even inside `jit`, so that values can be checked."""

    @wraps(function)
    def wrapper(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        if is_traced((args, kwargs)):
            return function(*args, **kwargs)
        with eval_context():
            return function(*args, **kwargs)

    return wrapper


def as_pytree_function(function: Any, name: str) -> Callable[..., Any]:
    """Make a callable a pytree, so that whatever holds it passes through `jax.jit`."""
    if not callable(function):
        raise InputError(f"{name} must be a function, but is a {type(function).__name__}.")
    is_leaf = jax.tree_util.all_leaves([function])
    return jax.tree_util.Partial(function) if is_leaf else function


class Packed(eqx.Module):
    """A pytree with only its arrays as leaves, as plain `jit`, `vmap` and `grad` need.

    An `eqx.nn.MLP`, say, has its activation function for a leaf.
    """

    arrays: Any
    rest: tuple[tuple[Any, ...], Any] = eqx.field(static=True)

    def __init__(self, tree: Any):
        self.arrays, rest = eqx.partition(tree, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        self.rest = tuple(leaves), structure

    def unpacked(self) -> Any:
        leaves, structure = self.rest
        return eqx.combine(self.arrays, jax.tree.unflatten(structure, leaves))


def float_dtype(tree: Any) -> jnp.dtype:
    """The dtype that the tree's floating-point JAX arrays promote to. Scalars have no say."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array) and leaf.ndim]
    return jnp.result_type(float, *filter(eqx.is_inexact_array, leaves))


def cast(tree: Result, dtype: DTypeLike) -> Result:
    """Give every floating-point leaf one dtype."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if eqx.is_inexact_array(x) else x, tree)


def constant(tree: Result) -> Result:
    """`stop_gradient`, for a tree whose leaves need not all be arrays."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def choose(condition: Bool[Array, ""], first: Result, second: Result) -> Result:
    """`jnp.where`, for trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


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
    return _revised(condition, eqx.filter_closure_convert(update, tree), tree)


@eqx.filter_custom_jvp
def _revised(condition: Array, update: Callable[[Result], Result], tree: Result) -> Result:
    def once(tree: Result) -> Result:
        # The barrier stops XLA from lifting work out of the loop, where it would always be done.
        tree = jax.lax.optimization_barrier(tree)
        return choose(_in_this_run(condition), update(tree), tree)

    return only_if(in_any_run(condition), once, tree)


@_revised.def_jvp
@precise
def _(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    def reversible(condition: Array, update: Callable, tree: Any) -> Any:
        return when(condition, lambda: update(tree), tree)

    return eqx.filter_jvp(reversible, primals, tangents)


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


def shortcut(
    quick: Callable[..., Result], function: Callable[..., Result]
) -> Callable[..., Result]:
    """`quick`, with the derivatives of a function that gives the same result."""
    wrapped = jax.custom_jvp(lambda *args: quick(*args))
    wrapped.defjvp(precise(partial(jax.jvp, function)))
    return wrapped


def differentiable(wrap: Callable, function: Callable[..., Result]) -> Callable[..., Result]:
    """A `shortcut` by `wrap(function)`, where `wrap` changes how a `vmap` is run."""
    wrapped = jax.custom_jvp(lambda *args: wrap(function)(*args))

    @wrapped.defjvp
    @precise
    def _(primals: tuple, tangents: tuple) -> tuple[Result, Result]:
        result, change = jax.jvp(function, primals, tangents)
        # Under `vmap` this must batch the same results as the wrapped call, on the same axis.
        batched_alike = wrap(lambda *_: jnp.bool_(True))(*constant(primals))
        return choose(batched_alike, result, result), change

    return wrapped
