"""A linear model from a logged record."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxctrl.base.checks import as_count, as_positive
from jaxctrl.base.errors import (
    DivergenceError,
    InputError,
    checked,
    is_traced,
    is_violated,
)
from jaxctrl.base.numerics import symmetric
from jaxctrl.base.tracing import precise, settled
from jaxctrl.identification import search, subspace
from jaxctrl.identification.diagnostics import grows, quarters, richness
from jaxctrl.identification.layout import Blocks, Layout, Units
from jaxctrl.identification.model import IdentifiedModel
from jaxctrl.identification.noise_model import noise_covariances
from jaxctrl.identification.predictor import Fit, trace
from jaxctrl.identification.records import read_pair, sample_time, working_dtype
from jaxctrl.identification.refinement import error_covariance
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.noise import GaussianNoise

_HIGHEST_CHOSEN = 20
# Singular values, as multiples of what noise gives: one that shows a state, and one too small even
# for noise.
_SIGNIFICANT, _ABSENT = 1.5, 0.01


@settled
def identify(
    inputs: Any,
    outputs: Any,
    order: int | None = None,
    *,
    feedthrough: bool = True,
    closed_loop: bool = False,
    dt: Any = None,
) -> IdentifiedModel:
    """Fit a linear model, with its offsets, initial states and noise, to a logged record.

    Subspace estimates are refined by Gauss-Newton steps through the simulation. The model is
    stable unless the record itself grows without bound or `closed_loop` is set. With `order` it
    runs under `jit` and `vmap`. It has no derivative.

    Args:
        inputs: a (T, m) array or pandas object, or a list of them for several experiments.
        outputs: likewise, with a row for each row of the inputs. NaN marks a gap.
        order: the number of states. By default it is chosen from the singular values, up to 20.
        feedthrough: whether `y_t` may depend on `u_t`. If not, D is zero.
        closed_loop: set it if a controller chose the inputs from the outputs. The model is then
            the best one-step predictor, has no feedthrough, and may be unstable.
        dt: the sample time; by default the step of a pandas time index, in seconds.

    Raises:
        InputError: the record is too short, too poorly excited or too simple for this order.
            Under a transformation, what depends on its values gives a model of NaN instead.
    """
    u, y = read_pair(inputs, outputs)
    step = sample_time(u, y)
    dt = step if dt is None else dt
    if dt is not None:
        as_positive(dt, "dt")
    u, y = (x._replace(values=_no_derivative(x.values)) if is_traced(x) else x for x in (u, y))
    if order is None and is_traced((u, y)):
        raise InputError("The order sets shapes, so under jit or vmap it must be given.")
    order = None if order is None else as_count(order, "order", least=1)
    layout, dtype = Layout(u.lengths), working_dtype(u, y)
    reach = _horizons(layout, order or 1, u.width, y.width)
    units = (
        Units.of(u, "inputs", "is constant, so it does not excite the plant. Vary it or drop it."),
        Units.of(y, "outputs", "is constant or all missing, so it shows nothing. Drop it."),
    )
    standard = units[0].standard(u.values).astype(dtype), units[1].standard(y.values).astype(dtype)
    excited, highest = _excitation(standard[0], order, y.width)
    if order is None:
        affordable = (
            k for k in range(highest, 0, -1) if subspace.horizons(layout, k, u.width, y.width)
        )
        highest = next(affordable)
        reach = _horizons(layout, min(highest, _HIGHEST_CHOSEN // 2), u.width, y.width)
    blocks = layout.blocks(excited, standard[1], dtype)
    feedthrough = bool(feedthrough) and not closed_loop

    guesses, n = None, order
    # Gaps are first bridged by lines, and then by what the model of that record predicts.
    for _ in range(1 + (is_traced(y) or bool(np.isnan(y.values).any()))):
        found = subspace.analyse(blocks, guesses, layout, reach.long)
        strengths = found.variates.strengths
        if order is None:
            n = int(
                np.clip(
                    np.sum(np.asarray(strengths) > _SIGNIFICANT),
                    1,
                    min(highest, y.width * (reach.long - 1)),
                )
            )
        assert n is not None
        found = checked(found, strengths[n - 1] > _ABSENT, _too_simple(strengths, n))
        short = min(_horizons(layout, n, u.width, y.width).short, reach.long)
        starts = [
            subspace.first_estimate(each, n, u.width, y.width, feedthrough)
            for each in (subspace.analyse(blocks, guesses, layout, short), found)
        ]
        predictor = search.best_predictor(starts, blocks, len(u.lengths), feedthrough)
        guesses = _predictions(predictor, blocks)

    fit = predictor
    if not closed_loop:
        growing = _grows(standard[1], standard[0], quarters(u.ages), 1)
        fit, doubted = search.best_model(starts, predictor, blocks, layout, feedthrough, growing)
        if is_violated(~doubted):
            warnings.warn(_SEEMS_UNSTABLE, stacklevel=3)

    scales = tuple(unit.scale.astype(dtype) for unit in units)
    matrices, covariances, finite = _in_data_units(fit, blocks, *scales)
    error = DivergenceError("The fit overflowed. Look for outliers, or lower the order.")
    (A, B, C, D), covariances, fit = checked((matrices, covariances, fit), finite, error)
    shifts = fit.model.input_offset, fit.model.output_offset
    offsets = (unit.restored(shift) for unit, shift in zip(units, shifts, strict=True))
    system = LinearSystem(A, B, C, D if feedthrough else None, dt)
    noise = GaussianNoise(*covariances)
    return IdentifiedModel(system, noise, *offsets, fit.initial_states, strengths, u.names, y.names)


_SEEMS_UNSTABLE = (
    "This record looks like that of an unstable plant under feedback. The model returned is the "
    "stable one that simulates it best. For the plant itself, pass closed_loop=True."
)


@jax.custom_jvp
def _no_derivative(values: Array) -> Array:
    return values


@_no_derivative.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise InputError(
        "identify searches among models, and has no derivative. identify_dynamics, identify_markov "
        "and identify_bilinear have."
    )


def _horizons(layout: Layout, order: int, m: int, p: int) -> subspace.Horizons:
    if found := subspace.horizons(layout, order, m, p):
        return found
    depth = 2 * subspace.least_horizon(order, p)
    raise InputError(
        f"Too few samples: order {order} with {m} inputs and {p} outputs needs "
        f"{subspace.least_windows(order, m, p)} stretches of {depth} steps, which may overlap, and "
        f"there are {layout.count(depth)}. Record more or lower the order. Time is the first axis."
    )


def _excitation(inputs: Any, order: int | None, p: int) -> tuple[Any, int]:
    """The inputs, if they excite a model of this order, and the highest order that they excite."""

    def needed(order: int) -> int:
        return max(3, order + -(-order // p))

    orders, independent = richness(inputs, needed(max(order or 0, _HIGHEST_CHOSEN)))
    error = InputError(
        "One input is a combination of the others, so their effects cannot be told apart. Drop "
        "it, or vary it on its own."
    )
    inputs = checked(inputs, independent, error)
    if is_traced(orders):
        return checked(inputs, orders >= needed(order or 1), error), order or 1
    poorest = int(np.argmin(orders := np.asarray(orders)))
    if orders[poorest] < needed(order or 1):
        raise InputError(
            f"Input {poorest} does not excite the plant enough: its order of excitation is "
            f"{orders[poorest]} (a sinusoid gives 2), and a model of order {order or 1} needs "
            f"{needed(order or 1)}. Use a richer signal, such as those in jaxctrl.excitation, or a "
            "lower order. Before a step, log that many samples."
        )
    return inputs, max(k for k in range(1, _HIGHEST_CHOSEN + 1) if needed(k) <= orders[poorest])


def _too_simple(strengths: Array, order: int) -> InputError:
    shown = 0 if is_traced(strengths) else np.sum(np.asarray(strengths) > _ABSENT)
    return InputError(
        f"The data cannot support order {order}: {shown} states explain them to rounding. Lower "
        "the order, or leave it out to have it chosen."
    )


_grows = jax.jit(grows, static_argnames="degree")


@jax.jit
@precise
def _predictions(fit: Fit, blocks: Blocks) -> Array:
    return trace(fit, blocks).predictions


@jax.jit
@precise
def _in_data_units(fit: Fit, blocks: Blocks, u_scale: Array, y_scale: Array) -> tuple:
    model, (states, errors, _) = fit.model, trace(fit, blocks)
    process, measurement = noise_covariances(model, error_covariance(errors, blocks))
    real = blocks.seen.any(axis=2, keepdims=True)
    states = jnp.where(real, states, 0).reshape(-1, states.shape[-1])
    prior = symmetric(states.T @ states) / real.sum().astype(states.dtype)
    u_scale, y_scale = u_scale[None], y_scale[:, None]
    matrices = model.A, model.B / u_scale, y_scale * model.C, y_scale * model.D / u_scale
    covariances = process, y_scale * measurement * y_scale.T, None, prior
    parts = jax.tree.leaves((matrices, covariances))
    return matrices, covariances, jnp.array([jnp.isfinite(part).all() for part in parts]).all()
