"""Compilation at entry points, and the helpers that make user objects safe to trace."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_context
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
    """The dtype that the tree's floating-point JAX arrays promote to, and at least float32.

    Scalars have no say.
    """
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array) and leaf.ndim]
    dtype = jnp.result_type(float, *filter(eqx.is_inexact_array, leaves))
    return jnp.promote_types(dtype, jnp.float32)


def cast(tree: Result, dtype: DTypeLike) -> Result:
    """Give every floating-point leaf one dtype."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if eqx.is_inexact_array(x) else x, tree)


def constant(tree: Result) -> Result:
    """`stop_gradient`, for a tree whose leaves need not all be arrays."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def choose(condition: Bool[Array, ""], first: Result, second: Result) -> Result:
    """`jnp.where`, for trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)
