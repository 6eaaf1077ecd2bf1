"""Check that tracing a number leaves its meaning alone.

Python's integers never wrap and its floats have 64 bits. JAX's have 32 by default, and give no
error for `seed * 10**6` or `10 ** -k`. So the range of each integer is followed through the trace.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from jaxctrl.base.errors import InputError
from jaxctrl.experiments.sweeps.grid import Column

Range = tuple[int, int]

# Operations whose extremes lie at the extremes of their arguments.
_MONOTONE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "convert_element_type": operator.pos,
    "shift_left": lambda number, bits: number * 2 ** min(bits, 64),
}


class WrappedIntegerError(InputError):
    """Passing the value untraced would not help, as JAX would cut that too, without a word."""


def traced_dtype(column: Column) -> Any:
    """JAX's dtype for the column, but unsigned where only that holds it, as with random seeds."""
    rows = column.rows
    dtype: Any = jax.dtypes.canonicalize_dtype(int if rows.dtype == object else rows.dtype, True)
    span = _span(column)
    if span is None or _holds(dtype, span):
        return dtype
    unsigned = np.dtype(f"u{dtype.itemsize}")
    return unsigned if _holds(unsigned, span) else dtype


def check_ranges(jaxpr: Jaxpr, columns: list[Column]) -> None:
    """Raise `OverflowError` unless the trace treats these columns as Python would."""
    for column in columns:
        span, dtype = _span(column), traced_dtype(column)
        if span is not None and not column.weak and not _holds(dtype, span):
            raise WrappedIntegerError(
                f"An axis holds the NumPy integer {max(span, key=abs)}, which JAX would cut to "
                f"{dtype}. Set jax_enable_x64, or use smaller values or an axis of keys."
            )
    spans: dict[Any, Range] = {
        variable: span
        for variable, column in zip(jaxpr.invars, columns, strict=True)
        if column.rows.ndim == 1 and (span := _span(column)) is not None
    }
    for equation in jaxpr.eqns:
        given = [_known(argument, spans) for argument in equation.invars]
        known = [span for span in given if span is not None]
        if len(known) < len(given) or all(isinstance(x, Literal) for x in equation.invars):
            continue
        if equation.primitive.name == "random_seed":
            _check_seed(known[0])
        if equation.primitive.name == "shift_right_logical":  # how JAX reads an integer exponent
            raise OverflowError("an integer power may wrap, or be rounded to zero")
        for result in equation.outvars:
            if _is_integer(result.aval):
                spans[result] = _apply(equation, known)

    for variable, span in spans.items():
        if not _holds(variable.aval.dtype, span):
            raise OverflowError(f"an integer may leave the range of {variable.aval.dtype}")
    for column in columns:
        if not _survives(column):
            raise OverflowError(f"a value is outside the range of {traced_dtype(column)}")


def _apply(equation: Any, spans: list[Range]) -> Range:
    name = equation.params.get("name", equation.primitive.name)
    largest = [max(map(abs, span)) for span in spans]
    if name in _MONOTONE:
        corners = [_MONOTONE[name](*corner) for corner in itertools.product(*spans)]
        return min(corners), max(corners)
    if name == "integer_pow":
        bound = largest[0] ** equation.params["y"]
    elif name in ("floor_divide", "remainder", "abs", "min", "max"):
        bound = max(largest)
    else:  # it may be anything, so no further arithmetic is safe
        limits = jnp.iinfo(equation.outvars[0].aval.dtype)
        return limits.min, limits.max
    return (0 if min(low for low, _ in spans) >= 0 else -bound), bound


def _check_seed(span: Range) -> None:
    bits = jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).bits
    if span[0] < -(2 ** (bits - 1)) or span[1] >= 2**bits:
        raise WrappedIntegerError(
            f"A seed may reach {max(span, key=abs)}, but jax.random.key keeps only {bits} bits of "
            "it, so different seeds could give the same run. Use smaller seeds, an axis of keys, "
            "or jax.random.fold_in to combine two. With jax_enable_x64 it keeps 64 bits."
        )


def _span(column: Column) -> Range | None:
    rows = column.rows
    is_integer = isinstance(rows, np.ndarray) and rows.dtype.kind in "iuO" and rows.size
    return (int(rows.min()), int(rows.max())) if is_integer else None


def _known(argument: Any, spans: dict[Any, Range]) -> Range | None:
    if not isinstance(argument, Literal):
        return spans.get(argument)
    return (int(argument.val), int(argument.val)) if _is_integer(argument.aval) else None


def _is_integer(aval: Any) -> bool:
    return aval.shape == () and jnp.issubdtype(aval.dtype, jnp.integer)


def _holds(dtype: Any, span: Range) -> bool:
    return jnp.iinfo(dtype).min <= span[0] and span[1] <= jnp.iinfo(dtype).max


def _survives(column: Column) -> bool:
    """Whether no value wraps, and no lone number overflows or vanishes, in the traced dtype."""
    rows, dtype = column.rows, traced_dtype(column)
    if (span := _span(column)) is not None:
        return _holds(dtype, span)
    if rows.dtype == dtype or rows.ndim > 1:
        return True
    sizes = np.abs(rows[np.isfinite(rows) & (rows != 0)])
    return bool(np.all((jnp.finfo(dtype).tiny <= sizes) & (sizes <= jnp.finfo(dtype).max)))
