"""Turn what users pass into arrays of a known shape, or say what is wrong with it."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.errors import InputError, checked, is_traced
from jaxctrl.base.tracing import settled

# A size, or a name for a size that is free. Axes that share a name must be equal.
Shape = tuple[int | str, ...]


@settled
def as_array(value: Any, name: str, *shapes: Shape, finite: bool = True) -> Float[Array, "..."]:
    """Convert to a floating-point array that has one of `shapes`, if any are given.

    A scalar stands for an array whose axes all have length one. NaN is refused, and so is
    infinity unless `finite` is false.
    """
    try:
        array = jnp.asarray(value if is_traced(value) else _native(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from None
    if jnp.iscomplexobj(array):
        raise InputError(f"{name} must be real, but is complex.")
    if array.dtype not in (jnp.float32, jnp.float64):
        array = array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else float)
    if not is_traced(array):
        values = np.asarray(array)
        bad = ~np.isfinite(values) if finite else np.isnan(values)
        if bad.any():
            index = tuple(np.argwhere(bad)[0].tolist())
            raise InputError(
                f"{name} holds {values[index]} at index {index} in {array.dtype}. "
                "Remove or fill the values that are not finite."
            )
    return with_shape(array, name, *shapes) if shapes else array


def _native(value: Any) -> Any:
    return value if isinstance(value, Array) else np.asarray(value)


def with_shape(array: Array, name: str, *shapes: Shape) -> Array:
    """Return the array if it has one of `shapes`. A scalar is reshaped where that is unique."""
    if any(_fits(array.shape, shape) for shape in shapes):
        return array
    ones = (1,) * len(shapes[0])
    if array.ndim == 0 and _fits(ones, shapes[0]):
        return array.reshape(ones)
    needed = " or ".join(str(shape).replace("'", "") for shape in shapes)
    raise InputError(f"{name} has shape {array.shape}, but needs shape {needed}.")


def _fits(given: tuple[int, ...], shape: Shape) -> bool:
    named: dict[str, int] = {}
    return len(given) == len(shape) and all(
        size == (named.setdefault(axis, size) if isinstance(axis, str) else axis)
        for size, axis in zip(given, shape, strict=True)
    )


def as_series(value: Any, name: str, width: int | str) -> Float[Array, "T width"]:
    """Convert to an array with a row per step. A flat array is a series of one channel."""
    array = as_array(value, name)
    if array.ndim == 1 and _fits((1,), (width,)):
        return array[:, None]
    return with_shape(array, name, ("T", width))


def as_positive(value: Any, name: str, *shapes: Shape, or_zero: bool = False) -> Array:
    """Convert to an array of positive numbers; a scalar unless `shapes` says otherwise."""
    array = as_array(value, name, *(shapes or [()]))
    values = array if is_traced(array) else np.asarray(array)
    error = InputError(f"{name} must be {'zero or ' if or_zero else ''}positive.")
    return checked(array, values >= 0 if or_zero else values > 0, error)


def as_count(value: Any, name: str, least: int = 0) -> int:
    """Convert to a Python integer, which can set the shape of an array."""
    try:
        count = operator.index(value)
    except TypeError:
        raise InputError(
            f"{name} sets a shape, so it must be an integer that is not traced, but is {value!r}."
        ) from None
    if count < least:
        raise InputError(f"{name} must be at least {least}, but is {count}.")
    return count
