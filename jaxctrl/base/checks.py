"""Turn what users pass into arrays of a known shape, or say what is wrong with it."""

import functools
import operator
from collections.abc import Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxctrl.base.errors import InputError, checked, is_traced
from jaxctrl.base.tracing import settled

# A size, or a name for a size that is free. Axes that share a name must be equal.
Shape = tuple[int | str, ...]
Allowed = Literal["nan", "inf", "both"] | None
Names = tuple[Hashable, ...] | None  # of a signal's channels


@settled
def as_array(value: Any, name: str, *shapes: Shape, allow: Allowed = None) -> Float[Array, "..."]:
    """Convert to a floating-point array that has one of `shapes`, if any are given.

    A scalar stands for an array whose axes all have length one. NaN and infinity are refused,
    but for what `allow` names.
    """
    return on_device(read_array(value, name, *shapes, allow=allow))


def on_device(array: Any) -> Array:
    """A quicker `jnp.asarray`."""
    return array if isinstance(array, Array) else _identity(array)


_identity = jax.jit(lambda array: array)


def read_array(value: Any, name: str, *shapes: Shape, allow: Allowed = None) -> Any:
    """`as_array`, but what is on the host stays there, for a compiled call to move more quickly."""
    try:
        array: Any = value if isinstance(value, Array) else _gather(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from None
    if array.dtype.kind == "c":
        raise InputError(f"{name} must be real, but is complex.")
    dtype = np.float32 if _is_narrow(array.dtype) else jax.dtypes.canonicalize_dtype(float)
    # NumPy's is always copied. JAX may share its memory, and read it after the caller writes again.
    if array.dtype != dtype:
        with np.errstate(over="ignore"):  # reported below
            array = array.astype(dtype)
    elif isinstance(array, np.ndarray):
        array = array.copy(order="K")
    if (
        allow != "both"
        and not is_traced(array)
        and not np.isfinite(values := np.asarray(array)).all()
    ):
        bad = {None: ~np.isfinite(values), "nan": np.isinf(values), "inf": np.isnan(values)}[allow]
        if bad.any():
            index = tuple(np.argwhere(bad)[0].tolist())
            raise InputError(
                f"{name} holds {values[index]} at index {index} in {array.dtype}. "
                "Remove or fill the values that are not finite."
            )
    return with_shape(array, name, *shapes) if shapes else array


@functools.cache
def _is_narrow(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4


def _gather(value: Any) -> Any:
    if is_traced(value):
        return jnp.asarray(value)
    # A masked entry and a None both stand for a missing value.
    array = value.astype(float).filled(np.nan) if np.ma.is_masked(value) else np.asarray(value)
    if array.dtype.kind in "SUMm":
        raise TypeError(f"it holds {array.dtype}.")
    return array.astype(float) if array.dtype == object else array


def by_name(value: Any, name: str, names: Names) -> Any:
    """The named entries of a dict or a pandas row, in order. Anything else goes by position."""
    if names is None or not hasattr(value, "keys"):
        return value
    if all(each in value for each in names):
        return [value[each] for each in names]
    if (own := list(value.keys())) == list(range(len(own))):
        return value
    raise InputError(f"{name} has the entries {own}, but needs {list(names)}.")


def with_shape(array: Array, name: str, *shapes: Shape) -> Array:
    """Return the array if it has one of `shapes`. A scalar is reshaped where that is unique."""
    if _fits(array.shape, *shapes):
        return array
    ones = (1,) * len(shapes[0])
    if array.ndim == 0 and _fits(ones, shapes[0]):
        return array.reshape(ones)
    needed = " or ".join(str(shape).replace("'", "") for shape in shapes)
    raise InputError(f"{name} has shape {array.shape}, but needs shape {needed}.")


@functools.lru_cache(maxsize=1024)
def _fits(given: tuple[int, ...], *shapes: Shape) -> bool:
    def fits(shape: Shape) -> bool:
        named: dict[str, int] = {}
        return len(given) == len(shape) and all(
            size == (named.setdefault(axis, size) if isinstance(axis, str) else axis)
            for size, axis in zip(given, shape, strict=True)
        )

    return any(map(fits, shapes))


def is_listed_array(node: Any) -> bool:
    """Whether a node of a user's pytree is a list of numbers, which stands for one array."""

    def is_entry(x: Any) -> bool:
        return isinstance(x, int | float) or getattr(x, "ndim", None) == 0 or is_listed_array(x)

    return isinstance(node, list) and len(node) > 0 and all(map(is_entry, node))


def layout(tree: Any) -> Any:
    """The structure of a tree and the shapes of its leaves, which a loop's state must keep."""
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def as_series(
    value: Any, name: str, width: int | str, allow: Allowed = None
) -> Float[Array, "T width"]:
    """Convert to an array with a row per step. A flat array is a series of one channel."""
    array = as_array(value, name, allow=allow)
    if array.ndim == 1 and _fits((1,), (width,)):
        return array[:, None]
    return with_shape(array, name, ("T", width))


@settled
def as_positive(value: Any, name: str, *shapes: Shape, or_zero: bool = False) -> Array:
    """Convert to an array of positive numbers; a scalar unless `shapes` says otherwise."""
    return on_device(read_positive(value, name, *shapes, or_zero=or_zero))


def read_positive(value: Any, name: str, *shapes: Shape, or_zero: bool = False) -> Any:
    """`as_positive`, but what is on the host stays there."""
    array = read_array(value, name, *(shapes or [()]))
    values = array if is_traced(array) else np.asarray(array)
    error = InputError(f"{name} must be {'zero or ' if or_zero else ''}positive.")
    return checked(array, values >= 0 if or_zero else values > 0, error)


def read_symmetric(value: Any, name: str, *shapes: Shape) -> Any:
    """`read_array` for matrices that are symmetric but for rounding, in any units."""
    array = read_array(value, name, *shapes)
    xp = jnp if is_traced(array) else np
    values = xp.asarray(array)
    sizes = xp.sqrt(xp.abs(values)).max(axis=-1, keepdims=True, initial=0)
    # Float32's rounding is allowed in float64 too, as that is where the values may be from.
    close = xp.abs(values - values.mT) <= 1e-5 * sizes * sizes.mT
    error = InputError(f"{name} must be symmetric. Pass ({name} + {name}.T) / 2.")
    return checked(array, close, error)


def as_box(box: Any, name: str) -> tuple[Array, Array] | None:
    """Convert a pair (low, high) of bounds. A bound that is None is infinite."""
    if box is None:
        return None
    if not hasattr(box, "__len__") or len(box) != 2:
        raise InputError(f"{name} must be a pair (low, high).")
    low = as_array(
        -np.inf if box[0] is None else box[0], f"{name}'s low", (), ("size",), allow="inf"
    )
    high = as_array(
        np.inf if box[1] is None else box[1],
        f"{name}'s high",
        (),
        low.shape or ("size",),
        allow="inf",
    )
    return checked((low, high), low <= high, InputError(f"{name} has a low above its high."))


def check_covers(steps: int | None, limits: dict[str, int | None]) -> None:
    """Refuse a length that outruns the data of any named part. None is an endless one."""
    for name, limit in limits.items():
        if limit is None:
            continue
        if steps is None:
            raise InputError(f"The {name} varies in time, so the horizon is finite: pass steps.")
        if limit < steps:
            raise InputError(f"This needs {steps} steps, but the {name} covers only {limit}.")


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


def as_key(key: Any) -> PRNGKeyArray:
    """Refuse anything but one JAX key, of either kind."""
    if isinstance(key, Array | np.ndarray):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if typed else key.shape == (2,) and key.dtype == jnp.uint32:
            return jnp.asarray(key)
    raise InputError(f"key must be one JAX key, such as jax.random.key(0), but is {key!r}.")
