"""Derivatives for a root that a search without any has found."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


def as_root(function: Callable[[Array], Array], found: Array) -> Array:
    """`found`, moving with what an elementwise `function` closes over so as to hold its value."""
    return jax.lax.custom_root(
        function, found, lambda _, x: x, lambda slope, y: y / slope(jnp.ones_like(y))
    )
