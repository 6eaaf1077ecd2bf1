"""How jaxctrl fails: an exception when values are known, NaN under a transformation."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import ArrayLike

Tree = TypeVar("Tree")


class JaxctrlError(Exception):
    """The base of every error that jaxctrl raises."""


class InputError(JaxctrlError, ValueError):
    """An argument has the wrong shape, kind or value."""


class StabilityError(JaxctrlError, ValueError):
    """A plant cannot be stabilised, or a gain does not stabilise it."""


class InfeasibleError(JaxctrlError, ValueError):
    """No design meets what was asked of it."""


class PrecisionError(JaxctrlError, ArithmeticError):
    """A problem is too badly conditioned for its dtype."""


class DivergenceError(JaxctrlError, ArithmeticError):
    """A run or a search left the finite numbers, or did not settle."""


@contextlib.contextmanager
def explained(advice: str) -> Iterator[None]:
    """Turn what a user's function raises on being traced into an `InputError` with this advice."""
    try:
        yield
    except JaxctrlError:
        raise
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(f"{advice} {error}") from error


def is_traced(tree: Any) -> bool:
    """Whether `jit`, `vmap` or `grad` hides the value of any leaf."""
    for leaf in jax.tree_util.default_registry.flatten(tree)[0]:  # noqa: SIM110 (it is quicker)
        if isinstance(leaf, Tracer):
            return True
    return False


def is_violated(condition: ArrayLike) -> bool:
    """Whether the condition's value is known, and false somewhere."""
    return not is_traced(condition) and not np.asarray(condition).all()


def nan_unless(ok: ArrayLike, tree: Tree) -> Tree:
    """Turn the tree's floating-point leaves into NaN unless `ok`."""

    def mark(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        # A product, because a selection would give a failed result a gradient of zero. And a sum,
        # because XLA turns a product with a mask into a selection.
        factor = jnp.where(ok, 1, jnp.nan).astype(jnp.result_type(leaf))
        return leaf * factor + (factor - 1)

    return jax.tree.map(mark, tree)


def checked(tree: Tree, ok: ArrayLike, error: JaxctrlError) -> Tree:
    """Return `tree` if `ok` holds throughout; else raise, or give NaN under a transformation."""
    if is_traced((tree, ok)):
        return nan_unless(jnp.all(ok), tree)
    if is_violated(ok):
        raise error
    return tree


def checked_finite(tree: Tree, error: JaxctrlError) -> Tree:
    """`checked`, on whether every entry is finite."""
    return checked(tree, all_finite(tree), error)


def all_finite(tree: Any) -> Any:
    """Whether every entry is finite. Known values are checked on the host, which is quicker."""
    xp = jnp if is_traced(tree) else np
    return xp.array([xp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()
