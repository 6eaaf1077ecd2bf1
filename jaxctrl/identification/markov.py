"""Markov parameters by regression on past inputs, for linear and for bilinear outputs."""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError, StabilityError, checked, is_traced, nan_unless
from jaxctrl.base.tracing import compiled, differentiable, in_turn_on_cpu, settled
from jaxctrl.identification.diagnostics import grows, peak, quarters
from jaxctrl.identification.records import Signal, read_pair, working_dtype
from jaxctrl.linalg.least_squares import Block, least_norm, least_singular_value, regress

# What multiplies the past inputs: one, each present input, or both.
Factors = Literal["linear", "bilinear", "general"]

GROWING = (
    "The outputs grow without bound, but this estimator assumes a stable plant. Stabilise the "
    "plant first, or pass a list of many short experiments."
)


class Design(eqx.Module):
    """The base of estimates that come from one regression."""

    _root: Float[Array, "k d"]

    @property
    def smallest_singular_value(self) -> Float[Array, ""]:
        """Of the design matrix; the errors scale as its inverse. It is computed when read."""
        return compiled(least_singular_value)(self._root)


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
        underdetermined: allow too few or too poor data, and give the solution of least norm.

    Raises:
        InputError: the data do not determine the parameters. NaN under a transformation.
        StabilityError: the outputs grow without bound. NaN under a transformation.
    """
    markov, errors, root = lagged_regression(
        *read_pair(inputs, outputs, allow="both"),
        as_count(history, "history"),
        "linear",
        underdetermined,
    )
    return MarkovEstimate(root, markov[:, 0], errors[:, 0])


def lagged_regression(
    u: Signal, y: Signal, history: int, factors: Factors, underdetermined: bool
) -> tuple[Float[Array, "lags factors p m"], Float[Array, "lags factors p m"], Array]:
    """The parameters, their standard errors, and the root of the design."""
    ages, dtype = u.ages, working_dtype(u, y)
    usable = ages >= history
    if not is_traced(y):
        if (np.abs(y.values) > np.finfo(dtype).max).any():
            raise StabilityError(f"The outputs overflow {dtype}. {GROWING}")
        usable &= ~np.isnan(y.values).any(axis=1)
    count = {"linear": 1, "bilinear": u.width, "general": 1 + u.width}[factors]
    unknowns = count * u.width * (history + (factors == "linear"))
    if usable.sum() < (1 if underdetermined else unknowns):
        raise InputError(
            f"Too few samples: there are {unknowns} unknowns for each output, and {usable.sum()} "
            f"steps that have {history} before them and all their outputs. Record more, shorten "
            "history, or pass underdetermined=True. Time is the first axis."
        )
    data = *(x.values.astype(dtype, copy=False) for x in (u, y)), usable, quarters(ages)
    found, growing, excited = _regression(data, history, factors, bool(underdetermined))
    found = checked(found, ~growing, StabilityError(GROWING))
    error = InputError(
        "The inputs do not excite the plant: the regressors are dependent, as they are under a "
        "constant, a few sinusoids, or inputs that move together. Use independent random inputs, "
        "such as jaxctrl.excitation.rademacher, shorten history, or pass underdetermined=True."
    )
    return checked(found, excited, error)


@compiled
def _regression(data: tuple, *options: Any) -> tuple[tuple[Array, Array, Array], Array, Array]:
    # One record's rows stay in a CPU's cache, and a batch's do not.
    return differentiable(in_turn_on_cpu, lambda *data: _one_regression(*data, *options))(*data)


def _one_regression(
    u: Float[Array, "T m"],
    y: Float[Array, "T p"],
    usable: Bool[Array, " T"],
    quarter: Array,
    history: int,
    factors: Factors,
    underdetermined: bool,
) -> tuple[tuple[Array, Array, Array], Array, Array]:
    (steps, m), p = u.shape, y.shape[1]
    usable &= ~jnp.isnan(y).any(axis=1)
    # Products of four inputs would leave float32's range in ordinary units.
    u_unit, y_unit = (peak(x) for x in (u, y))
    lags = range(0 if factors == "linear" else 1, history + 1)

    def rows(start: Array, size: int) -> Block:
        index = start + jnp.arange(size + history)
        window, targets = (x.at[index].get(mode="fill", fill_value=0).T for x in (u, y))
        window, targets = window / u_unit, targets / y_unit
        kept = usable.at[index[history:]].get(mode="fill", fill_value=False)[None]
        past = jnp.vstack([window[:, history - lag :][:, :size] for lag in lags])
        one, now = jnp.ones_like(past[:1]), window[:, history:]
        factor = {"linear": one, "bilinear": now, "general": jnp.vstack([one / u_unit, now])}
        return Block(factor[factors] * kept, past, jnp.where(kept, targets[:, history:], 0))

    length = steps - history
    found = least_norm(rows, length) if underdetermined else regress(rows, length, usable.sum())
    degree = 1 if factors == "linear" else 2
    markov, errors = (
        (x * y_unit / u_unit**degree).reshape(p, -1, len(lags), m).transpose(2, 1, 0, 3)
        for x in found[:2]
    )
    excited = found.independence > max(jnp.finfo(u.dtype).eps ** 0.5, 1e-6)
    parts = nan_unless(jnp.isfinite(markov).all(), (markov, errors, found.root / u_unit**degree))
    return parts, grows(y, u, quarter, degree), excited
