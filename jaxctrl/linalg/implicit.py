"""Derivatives for a root that a search without any has found."""

from collections.abc import Callable

import equinox as eqx
import jax
from jaxtyping import Array

from jaxctrl.base.shortcuts import change_in
from jaxctrl.base.tracing import constant, precise
from jaxctrl.linalg.dense import solve


def as_root(function: Callable[[Array], Array], found: Array) -> Array:
    """`found`, moving with what `function` closes over so as to hold its value.

    `lax.custom_root` traces derivatives where none is taken, and JAX 0.11 cannot linearise a batch
    of it.
    """
    return _root(eqx.filter_closure_convert(function, found), constant(found))


@eqx.filter_custom_jvp
def _root(function: Callable[[Array], Array], found: Array) -> Array:
    return found


@_root.def_jvp
@precise
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    function, root = primals[0], _root(*primals)
    push = change_in(lambda function, x: function(x), (function, root), tangents[:1])
    slopes = jax.jacfwd(function)(root).reshape(root.size, root.size)
    return root, -solve(slopes, push.reshape(-1, 1)).reshape(root.shape)
