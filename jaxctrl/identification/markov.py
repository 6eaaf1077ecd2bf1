"""Markov parameters by regression on past inputs, for linear and for bilinear outputs."""

from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.batching import in_turn_on_cpu
from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError, StabilityError, checked, is_traced, nan_unless
from jaxctrl.base.numerics import peak
from jaxctrl.base.shortcuts import differentiable
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.identification.diagnostics import grows, quarters
from jaxctrl.identification.records import Signal, read_pair, working_dtype
from jaxctrl.linalg.least_squares import Block, least_norm, least_singular_value, regress, window

# What multiplies the past inputs: one, each present input, or both.
Factors = Literal["linear", "bilinear", "general"]

# The error bars compare this many stretches of the record, or more if it has more blocks.
_STRETCHES = 64
_NOT_EXCITED = (
    "The inputs do not excite the plant: the regressors are dependent, as they are under a "
    "constant, a few sinusoids, or inputs that move together. Use independent random inputs, "
    "such as jaxctrl.excitation.rademacher, shorten history, or pass underdetermined=True."
)
_GROWING = (
    "The outputs grow without bound, but this estimator assumes a stable plant. Stabilise the "
    "plant first, or pass a list of many short experiments."
)

# The parameters and their standard errors, both (lags, factors, p, m), and the design's root.
_Parameters = tuple[Array, Array, Array]


class Record(NamedTuple):
    inputs: Float[Array, "T m"]
    outputs: Float[Array, "T p"]
    usable: Bool[Array | np.ndarray, " T"]
    quarter: Int[Array | np.ndarray, " T"]


class Verdict(NamedTuple):
    bounded: Bool[Array, ""]
    excited: Bool[Array, ""]


class Design(eqx.Module):
    """The base of estimates that come from one regression.

    Attributes:
        design_root: W, with `W'W` the inverse of the design's Gram matrix.
    """

    design_root: Float[Array, "k d"]

    @property
    def smallest_singular_value(self) -> Float[Array, ""]:
        """Of the design matrix; the errors scale as its inverse. It is computed when read."""
        return compiled(least_singular_value)(self.design_root)


class MarkovEstimate(Design):
    """`D, C B, C A B, ...` as `markov_parameters` orders them, and their standard errors."""

    markov: Float[Array, "history+1 p m"]
    errors: Float[Array, "history+1 p m"]


@settled
def identify_markov(
    inputs: Any, outputs: Any, history: int, *, underdetermined: bool = False
) -> MarkovEstimate:
    """Regress `y_t` on `u_t .. u_{t-history}`, for a stable plant. `ho_kalman` realises the result.

    The data take the forms that `identify` does, measured from a steady state. A step with any
    output missing is left out. What the plant remembers beyond `history` counts as noise, which
    biases the estimate unless the inputs are white.

    Args:
        inputs: a (T, m) array.
        outputs: a (T, p) array.
        history: how many parameters follow D.
        underdetermined: allow too few or too poor data, and give the solution of least norm.

    Raises:
        InputError: the data do not determine the parameters. NaN under a transformation.
        StabilityError: the outputs grow without bound. NaN under a transformation.
    """
    history, underdetermined = as_count(history, "history"), bool(underdetermined)
    u, y = read_pair(inputs, outputs, allow="both")
    record = usable_record(u, y, history, "linear", underdetermined)
    return vetted(*_estimate(record, history, underdetermined))


@compiled
def _estimate(
    record: Record, history: int, underdetermined: bool
) -> tuple[MarkovEstimate, Verdict]:
    (markov, errors, root), verdict = lagged_regression(record, history, "linear", underdetermined)
    return MarkovEstimate(root, markov[:, 0], errors[:, 0]), verdict


def usable_record(
    u: Signal, y: Signal, history: int, factors: Factors, underdetermined: bool
) -> Record:
    """Refuse a record that overflows, or has fewer complete rows than unknowns."""
    ages, dtype = u.ages, working_dtype(u, y)
    usable = ages >= history
    if not is_traced(y.values) and not np.abs(y.values).max() <= np.finfo(dtype).max:
        if (np.abs(y.values) > np.finfo(dtype).max).any():
            raise StabilityError(f"The outputs overflow {dtype}. {_GROWING}")
        usable &= ~np.isnan(y.values).any(axis=1)
    count = {"linear": 1, "bilinear": u.width, "general": 1 + u.width}[factors]
    unknowns = count * u.width * (history + (factors == "linear"))
    if usable.sum() < (1 if underdetermined else unknowns):
        raise InputError(
            f"Too few samples: there are {unknowns} unknowns for each output, and {usable.sum()} "
            f"steps that have {history} inputs before them and all their outputs. Record more, "
            "shorten history, or pass underdetermined=True. Time is the first axis."
        )
    inputs, outputs = (x.values.astype(dtype, copy=False) for x in (u, y))
    return Record(inputs, outputs, usable, quarters(ages))


def vetted(estimate: Any, verdict: Verdict) -> Any:
    """The estimate, unless the record's values could not give one."""
    estimate = checked(estimate, verdict.bounded, StabilityError(_GROWING))
    return checked(estimate, verdict.excited, InputError(_NOT_EXCITED))


def lagged_regression(
    record: Record, history: int, factors: Factors, underdetermined: bool
) -> tuple[_Parameters, Verdict]:
    """`_regression`, with a batch taken in turn: one record's rows stay in a CPU's cache."""
    fit = partial(_regression, history=history, factors=factors, underdetermined=underdetermined)
    return differentiable(in_turn_on_cpu, fit)(*record)


def _regression(
    u: Float[Array, "T m"],
    y: Float[Array, "T p"],
    usable: Bool[Array, " T"],
    quarter: Array,
    history: int,
    factors: Factors,
    underdetermined: bool,
) -> tuple[_Parameters, Verdict]:
    (steps, m), p = u.shape, y.shape[1]
    usable &= ~jnp.isnan(y).any(axis=1)
    # Products of four inputs would leave float32's range in ordinary units.
    u_unit, y_unit = (peak(x) for x in (u, y))
    lags = np.arange(0 if factors == "linear" else 1, history + 1)

    def rows(start: Array, size: int) -> Block:
        inputs, targets, kept = (window(x, start, size + history) for x in (u, y, usable))
        inputs, targets, kept = inputs / u_unit, targets / y_unit, kept[None, history:]
        shifted = jax.vmap(lambda lag: jax.lax.dynamic_slice_in_dim(inputs, history - lag, size, 1))
        past = shifted(lags).reshape(-1, size)
        one, now = jnp.ones_like(past[:1]), inputs[:, history:]
        factor = {"linear": one, "bilinear": now, "general": jnp.vstack([one / u_unit, now])}
        return Block(factor[factors] * kept, past, jnp.where(kept, targets[:, history:], 0))

    if underdetermined:
        found = least_norm(rows, steps - history)
    else:
        found = regress(rows, steps - history, usable.sum(), _STRETCHES)
    degree = 1 if factors == "linear" else 2
    markov, errors = (
        (x * y_unit / u_unit**degree).reshape(p, -1, len(lags), m).transpose(2, 1, 0, 3)
        for x in found[:2]
    )
    # Stricter than `is_determined`: a computed sinusoid's rounding must not pass for excitation.
    excited = found.independence > max(jnp.finfo(u.dtype).eps ** 0.5, 1e-6)
    parts = nan_unless(jnp.isfinite(markov).all(), (markov, errors, found.root / u_unit**degree))
    return parts, Verdict(~grows(y, u, quarter, degree), excited)
